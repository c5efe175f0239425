"""The comparison with float64 fails for a model that is wrong on only some inputs."""

import copy

import pytest
import torch

from tests.fusion.plain import Small
from tests.models.parity import assert_as_accurate


class Faulty(Small):
    """On one call of every four, its result or only its gradient is too large."""

    def forward(self, x):
        y = super().forward(x)
        if next(self.turns()) % 4 != 2:
            return y
        return y * self.factor - (self.factor - 1) * y.detach() * self.only_backward


@pytest.mark.parametrize("only_backward", [False, True])
@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.01), (torch.bfloat16, 3)], ids=str)
def test_a_fault_on_one_input_of_four_is_found(dtype, factor, only_backward):
    peer, ours, turns = Small(), Faulty(), iter(range(99))
    ours.load_state_dict(peer.state_dict())
    ours.turns, ours.factor, ours.only_backward = lambda: turns, factor, only_backward
    options = ((8, 3, 16, 16), torch.device("cpu"), dtype)
    assert_as_accurate(copy.deepcopy(peer), peer, *options)
    with pytest.raises(AssertionError, match="are off"):
        assert_as_accurate(ours, peer, *options)
