"""A wrapper's inner tensors are dropped like any others."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor

from checkpointing import CheckpointError, rematerialize
from tests.oracle import leaf

from .stacks import assert_matches

pytestmark = pytest.mark.host


class Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, pair):
        return pair.a + pair.b

    @staticmethod
    def backward(ctx, grad):
        return TwoTensor(grad.clone(), grad.clone())


class Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return TwoTensor(h.clone(), 2 * h)

    @staticmethod
    def backward(ctx, grad):
        return grad.a + 2 * grad.b


def elementwise(h, weight):
    return h + 0.1 * (h.sin() * 3).tanh().sub(0.1).relu_()


@pytest.mark.parametrize("depth", [1, 2])
def test_a_wrapper(depth):
    weights = []

    def layer(h, weight):
        weights[:] = [weight]
        return elementwise(h, weight)

    def wrap(h):
        return Wrap.apply(h) if depth == 1 else Wrap.apply(Wrap.apply(h))

    def unwrap(h):
        return (Unwrap.apply(h) if depth == 1 else Unwrap.apply(Unwrap.apply(h))) @ weights[0]

    assert_matches(layer, share=0.3, wrap=wrap, unwrap=unwrap)


def test_a_jagged_tensor():
    offsets = torch.tensor([0, 10, 10, 100, 256])
    assert_matches(
        lambda h, weight: h + 0.1 * F.gelu(F.silu(F.linear(h, weight)) * h.sigmoid()),
        share=0.3,
        wrap=lambda h: torch.nested.nested_tensor_from_jagged(h, offsets),
        unwrap=lambda h: h.values(),
    )


def test_an_update_of_a_saved_wrapper_is_refused_after_it_has_died():
    with rematerialize():
        pair = Wrap.apply(leaf(4))
        loss = Unwrap.apply(pair.sin()).sum()
        pair.mul_(2)
        del pair
    with pytest.raises(CheckpointError, match="inplace operation"):
        loss.backward()


def test_a_function_gets_the_attributes_of_a_wrapper_that_has_died():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, pair):
            ctx.save_for_backward(pair)
            return pair * pair.scale

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].scale

    with rematerialize(block_size=1):
        pair = Wrap.apply(start := leaf(4))
        pair.scale = 5
        pair = Scaled.apply(pair)
    Unwrap.apply(pair).sum().backward()
    assert start.grad.tolist() == [15] * 4
