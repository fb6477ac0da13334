from helpers import bright_or_dark, fit, pooled

TRAIN, VAL = bright_or_dark(), bright_or_dark(seed=1)


def test_callbacks_get_every_event_and_cannot_spoil_the_record(tmp_path):
    kinds = []
    callbacks = [lambda event: event.clear(), lambda event: kinds.append(event["event"])]
    fit(pooled(), TRAIN, VAL, steps=20, out=tmp_path, callbacks=callbacks)
    assert len(kinds) == len((tmp_path / "events.jsonl").read_text().splitlines())
    assert (kinds[0], kinds[-1]) == ("start", "end")
