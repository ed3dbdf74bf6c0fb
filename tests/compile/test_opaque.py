"""Draws, custom operators and fused layers compile, with eager's results and random numbers."""

import functools

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn

import checkpointing
from tests.compile.scenarios import compiled_matches, through
from tests.oracle import grads, leaf

pytestmark = [pytest.mark.usefixtures("compiled_graphs", "no_fallback"), pytest.mark.slow]


@torch.library.custom_op("checkpointing_tests::sine", mutates_args=())
def sine(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy().copy()).sin()


@torch.library.custom_op("checkpointing_tests::cosine", mutates_args=())
def cosine(x: torch.Tensor) -> torch.Tensor:
    return x.cos()


@torch.library.custom_op("checkpointing_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("checkpointing_tests::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


sine.register_autograd(
    lambda ctx, grad: grad * cosine(ctx.saved_tensors[0]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def doubled(h, x):
    double_(x := x.clone())
    return h + x


def unused_draw(h, x):
    torch.bernoulli(x.sigmoid())
    return h + torch.randn(4)


BODIES = {
    "bernoulli": lambda h, x: h + torch.bernoulli(h.detach().sigmoid()),
    "bernoulli_": lambda h, x: h + torch.empty_like(x).bernoulli_(x.sigmoid()),
    "categorical": lambda h, x: h + F.one_hot(D.Categorical(logits=h).sample(), 4),
    "gumbel": lambda h, x: F.gumbel_softmax(h, hard=True),
    "poisson": lambda h, x: h + torch.poisson(x.exp()),
    "normal": lambda h, x: h + torch.normal(x, x.exp()),
    "gamma": lambda h, x: D.Gamma(h.exp(), 1.0).rsample(),
    "mixed order": lambda h, x: F.dropout(h + torch.rand(4) + torch.bernoulli(x.sigmoid())),
    "unused draw": unused_draw,
    "custom operator": lambda h, x: sine(h + x),
    "custom operator that writes": doubled,
    "attention": lambda h, x: F.scaled_dot_product_attention(*[(h + x)[None, None]] * 3)[0, 0],
}


@pytest.mark.parametrize("name", BODIES)
def test_compiles(name):
    compiled_matches(functools.partial(through, BODIES[name]))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_float32_recurrent_module(kind):
    def scenario(scan):
        net, h, xs = kind(4, 4).float(), leaf(3, 4), torch.randn(14, 3, 4).float()
        out, _ = scan(lambda h, x: (h := net((h + x)[None])[0][0], h), h.float(), xs)
        return grads(out.sum(), *net.parameters())

    compiled_matches(scenario, 1e-3)


def test_custom_operator_whose_result_changes_shape_is_refused():
    xs = torch.ones(14, 4)
    xs[10, 0] = -1
    step = lambda h, x: (h * positive(x).sum(), None)
    with pytest.raises(checkpointing.CheckpointError, match="another shape"):
        checkpointing.scan(step, leaf(4), xs, compile=True)
