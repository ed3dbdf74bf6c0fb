"""The options and rewrites that replace Inductor's own choices."""

import pytest
import torch

from checkpointing._compile import rules
from checkpointing._compile.specs import TensorSpec, aten
from checkpointing._torch.compiler import functional_graph


@pytest.mark.parametrize(
    ("fn", "dtype", "native"),
    [
        (lambda x: (x @ x).softmax(0).max(0)[0], torch.float32, True),
        (lambda x: x * x, torch.complex64, False),
        (lambda x: torch.linalg.solve_ex(x, x)[0], torch.float32, False),
    ],
)
def test_only_unrolled_graphs_that_inductor_lowers_whole_are_called_from_cpp(fn, dtype, native):
    graph = functional_graph(fn, [TensorSpec.of(torch.empty(3, 3, dtype=dtype))], False, {})
    assert rules.options_for(graph, unrolled=True)["cpp_wrapper"] is native
    assert not rules.options_for(graph, unrolled=False)["cpp_wrapper"]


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
