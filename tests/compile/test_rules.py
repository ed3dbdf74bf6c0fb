"""The options and rewrites that replace Inductor's own choices."""

import pytest
import torch

from checkpointing._compile import rules
from checkpointing._compile.specs import aten


@pytest.mark.parametrize("shape", [(1, 5), (3, 1), (4, 40), (0, 3)], ids=str)
def test_roll_rule(shape):
    x, roll = torch.randn(shape), rules.RULES[aten.roll.default]
    for shift in (-45, -17, -1, 0, 1, 2, 20, 41):
        for shifts, dims in [([shift], []), ([shift], [-1]), ([shift, 1], [0, 1])]:
            assert torch.equal(roll(x, shifts, dims), x.roll(shifts, dims))


def test_tanh_rule():
    sizes = torch.cat([torch.logspace(-30, 30, 5001), torch.linspace(0, 10, 200_001)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])]).float()
    torch.testing.assert_close(
        rules.tanh(x).double(), x.double().tanh(), rtol=3 * 2**-24, atol=0, equal_nan=True
    )
