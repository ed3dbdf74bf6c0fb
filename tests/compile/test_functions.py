"""Custom Functions compile, also those whose backward is not linear."""

import functools

import pytest
import torch
from torch import nn
from torch.autograd import Function

import checkpointing
from tests.compile.scenarios import compiled_matches, through
from tests.oracle import grads, leaf, rotation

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


@pytest.mark.parametrize(
    "rule", [lambda g: g, lambda g: g + 0.1, lambda g: g / g.norm()], ids=["ste", "adds", "norm"]
)
def test_function_on_an_ignored_part_of_the_state_does_not_run(rule):
    class Mark(Function):
        forward = staticmethod(lambda ctx, v: v.clone())
        backward = staticmethod(lambda ctx, g: rule(g))

    def scenario(scan):
        w, readout, h = rotation(), rotation(), leaf(4)

        def step(state, x):
            u = (state[0] @ w + x).sin()
            return (u, Mark.apply(state[1] @ readout + u)), u

        (u, _), _ = scan(step, (h, torch.zeros(4)), torch.randn(14, 4))
        return grads(u.sum(), w, h, readout)

    compiled_matches(scenario)


SETTINGS = {"sharpness": 1.0}


class Spike(Function):
    @staticmethod
    def forward(ctx, v, layer):
        ctx.save_for_backward(v)
        ctx.layer = layer
        return (v > 0).to(v)

    @staticmethod
    def backward(ctx, g):
        return g / (1 + ctx.layer.slope * ctx.layer.distance(ctx.saved_tensors[0])) ** 2, None


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("slope", torch.tensor(1.0))

    def distance(self, v):
        return SETTINGS["sharpness"] * v.abs()

    def step(self, h, x):
        v = self.linear(h) + x
        spikes = Spike.apply(v, self)
        return v - spikes, spikes


def spiking(before_backward, scan):
    SETTINGS["sharpness"], layer = 1.0, Layer()
    _, spikes = scan(layer.step, torch.zeros(4), torch.randn(14, 4))
    before_backward(layer, spikes)
    return grads(spikes.sum(), layer.linear.weight)


def test_buffer_that_only_backward_reads_changes_after_forward():
    with pytest.raises(checkpointing.CheckpointError, match="backward can read"):
        compiled_matches(functools.partial(spiking, lambda layer, _: layer.slope.mul_(3)))


def test_number_that_backward_reads_through_a_method_changes_after_forward():
    with pytest.raises(checkpointing.CheckpointError, match="backward can read"):
        compiled_matches(functools.partial(spiking, lambda *_: SETTINGS.update(sharpness=3.0)))


@pytest.mark.parametrize(
    "record",
    [lambda layer, s: setattr(layer, "rate", s.detach().mean()), lambda layer, _: layer.eval()],
    ids=["statistic", "eval"],
)
def test_attribute_that_backward_never_reads_may_change(record):
    compiled_matches(functools.partial(spiking, record))
