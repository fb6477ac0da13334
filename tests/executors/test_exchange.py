"""The exchange of gradients, between two ranks that take their turns in one process."""

from types import SimpleNamespace

import torch

from coarsefine.executors.exchange import averaged


def test_a_parameter_counts_as_used_even_on_a_rank_of_weight_zero():
    """Or only that rank's optimizer would move it, by its momentum and its decay."""
    parameters, sent = [torch.zeros(2) for _ in range(3)], []
    first = SimpleNamespace(all_reduce=sent.append)
    averaged(first, parameters, [torch.ones(2), torch.ones(2), None], loss=7.0, weight=0)
    second = SimpleNamespace(all_reduce=lambda flat: flat.add_(sent[0]))
    found = averaged(second, parameters, [torch.full((2,), 3.0), None, None], loss=5.0, weight=4)
    expected = [torch.full((2,), 3.0), torch.zeros(2), None], torch.tensor(5.0)
    torch.testing.assert_close(found, expected)
