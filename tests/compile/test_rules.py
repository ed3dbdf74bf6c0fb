"""The options and rewrites that replace Inductor's own choices."""

import pytest
import torch

from checkpointing._compile import rules
from checkpointing._compile.specs import aten
from tests.oracle import scan_matches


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


@pytest.mark.parametrize("exponent", [-1.5, -2.5])
def test_power_rule(exponent):
    x = torch.cat([torch.logspace(-30, 30, 601), torch.tensor([0, -1, torch.inf, torch.nan])])
    power = rules.RULES[aten.pow.Tensor_Scalar](x, exponent)
    torch.testing.assert_close(power, x**exponent, rtol=2e-15, atol=0, equal_nan=True)


@pytest.mark.parametrize("is_batched", [False, True])
def test_products_in_float32(is_batched, compiled_graphs, no_fallback):
    def scenario(scan):
        layer, mix = torch.nn.Linear(40, 50), (torch.randn(50, 80) / 7).requires_grad_()
        h, xs = torch.randn(32, 40, requires_grad=True), torch.randn(12, 32, 40)
        out, _ = scan(lambda h, x: (h + 0.1 * (layer(h + x) @ mix[:, ::2]).sin(), x), h, xs)
        cotangent = torch.randn(2, 32, 40) if is_batched else out.detach()
        inputs = h, mix, *layer.parameters()
        found = torch.autograd.grad(out, inputs, cotangent, is_grads_batched=is_batched)
        return [grad / 100 + 1 for grad in found]

    torch.set_default_dtype(torch.float32)
    scan_matches(scenario, 1e-5, compile=True)
