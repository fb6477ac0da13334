import torch

from coarsefine.runtime.clock import Clock


def test_reading_and_evaluation_are_off_the_clock_and_a_resume_goes_on_from_it(monkeypatch):
    now = [100.0]
    monkeypatch.setattr("coarsefine.runtime.clock.now", lambda: now[0])
    clock = Clock(torch.device("cpu"))
    phases = {"reading": 1, "handover": 2, "evaluation": 4, "checkpoints": 8}
    for name, seconds in phases.items():
        with clock.phase(name):
            now[0] += seconds
    assert (clock.read(), clock.phases) == (2 + 8, phases)

    resumed = Clock(torch.device("cpu"))
    resumed.restore(clock.read(), clock.phases)
    now[0] += 16
    assert (resumed.read(), resumed.phases) == (2 + 8 + 16, phases)
