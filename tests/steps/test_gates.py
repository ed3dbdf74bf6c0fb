"""Custom Functions compile, also those whose backward is not linear."""

import functools

import pytest
import torch
from torch.autograd import Function

import checkpointing
from tests.oracle import grads, leaf, rotation
from tests.steps.scenarios import compiled_matches, through

pytestmark = pytest.mark.usefixtures("compiled_graphs", "no_fallback")


class AuxiliaryLoss(Function):
    """The way in which a mixture of experts often attaches its balance loss."""

    forward = staticmethod(lambda ctx, h, loss: h.clone())
    backward = staticmethod(lambda ctx, g: (g, g.new_ones(())))


@pytest.mark.parametrize("used", [0, 1])
def test_auxiliary_loss_on_a_result_that_the_loss_ignores(used):
    def scenario(scan):
        w, h = rotation(), leaf(4)

        def step(h, x):
            h = (h @ w + x).sin()
            marked = AuxiliaryLoss.apply(h, h.square().sum())
            return (marked, h) if used else (h, marked)

        return grads(scan(step, h, torch.randn(14, 4))[used].sum(), w, h)

    compiled_matches(scenario)


def test_function_with_an_unused_output_gets_zeros():
    class Pair(Function):
        @staticmethod
        def forward(ctx, v):
            ctx.save_for_backward(v)
            return v.sin(), v.cos()

        backward = staticmethod(lambda ctx, a, b: a + (b + 0.1 * ctx.saved_tensors[0]))

    def scenario(scan):
        w, h = rotation(), leaf(4)
        out, _ = scan(lambda h, x: Pair.apply(h @ w + x), h, torch.randn(14, 4))
        return grads(out.sum(), w, h)

    compiled_matches(scenario)


def test_none_from_a_function_stays_none():
    class Spike(Function):
        forward = staticmethod(lambda ctx, v, threshold: (v > threshold).to(v))
        backward = staticmethod(lambda ctx, g: (g, None))

    def scenario(scan):
        w, h, threshold = rotation(), leaf(4), leaf(4)
        step = lambda h, x: (h := h @ w + Spike.apply(x + h, threshold), h * threshold)
        return grads(scan(step, h, torch.randn(14, 4))[0].sum(), w, h, threshold)

    compiled_matches(scenario)


def test_number_that_backward_reads_changes_after_forward():
    def scenario(scan):
        w, h, settings = rotation(), leaf(4), {"slope": 1.0}

        class Reverse(Function):
            forward = staticmethod(lambda ctx, h: h.clone())
            backward = staticmethod(lambda ctx, g: g * settings["slope"])

        out, _ = scan(lambda h, x: (Reverse.apply(h @ w) + x, h), h, torch.randn(14, 4))
        settings["slope"] = -1.1
        return grads(out.sum(), w, h)

    with pytest.raises(checkpointing.CheckpointError, match="backward can read"):
        compiled_matches(scenario)


def test_masked_assignment_in_backward_compiles():
    class Spike(Function):
        @staticmethod
        def forward(ctx, v):
            ctx.save_for_backward(v)
            return (v > 0).to(v)

        @staticmethod
        def backward(ctx, g):
            g = g.clone()
            g[ctx.saved_tensors[0].abs() > 0.5] = 0
            return g

    compiled_matches(functools.partial(through, lambda h, x: Spike.apply(h + x)))
