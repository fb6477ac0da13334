import signal

import pytest
from faults import at_step
from helpers import assert_same, events, weights
from killing import train


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("method", ["auto", "mrmf", "layer-parallel"])
def test_a_signal_saves_and_says_how_to_resume(tmp_path, method, number):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    augment = at_step(12, lambda: signal.raise_signal(number))
    with pytest.raises(KeyboardInterrupt, match=f"{number.name}.*--resume"):
        train(tmp_path / "run", method, augment=augment, checkpoint_seconds=1e6)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert signal.signal(signal.SIGINT, before) == signal.default_int_handler
    assert_same(
        weights(train(tmp_path / "run", method)), weights(train(tmp_path / "whole", method))
    )
    assert events(tmp_path / "run", "resume")[0]["step"] > 3
