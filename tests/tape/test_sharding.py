"""Weights that hooks gather for a layer and release after it, in one process."""

import contextlib

import pytest
import torch
from torch import nn

from benchmarks.measure import tensor_peak_of
from checkpointing import CheckpointError, checkpoint, rematerialize
from tests.oracle import assert_same, leaf

pytestmark = pytest.mark.host


class Product(torch.autograd.Function):
    """It saves the parameter itself, as ZeRO's linear layer does, and not a view of its memory."""

    @staticmethod
    def forward(ctx, h, weight):
        ctx.save_for_backward(weight)
        return h @ weight

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.saved_tensors[0].T, None


class Sharded(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.full = way, torch.linalg.qr(torch.randn(128, 128))[0].contiguous()
        self.weight = nn.Parameter(self.full.clone(), requires_grad=False)
        self.probe = nn.Parameter(torch.ones(()))
        self.release()
        self.register_forward_pre_hook(lambda *_: self.gather())
        self.register_forward_hook(lambda *_: self.release())
        self.register_full_backward_pre_hook(lambda *_: self.gather())
        self.register_full_backward_hook(lambda *_: self.release())

    def gather(self):
        received = torch.from_numpy(self.full.numpy().copy()).clone()
        if self.way == "assigned":
            self.weight.data = received
        else:
            self.weight.untyped_storage().resize_(received.nbytes)
            self.weight.data.copy_(received)

    def release(self):
        if self.way == "assigned":
            self.weight.data = torch.empty(0)
        else:
            self.weight.untyped_storage().resize_(0)

    def forward(self, h):
        inner = Product.apply(h.sin(), self.weight).tanh().exp().cos()
        out = h + 0.1 * Product.apply(inner, self.weight).sin().exp().cos()
        self.side = inner.square().mean() if self.way == "side loss" else None
        self.probed = (self.probe * inner.detach()).sum() if self.way == "probe" else None
        return out


def observe(way, region, *, backwards=1, wrap=lambda forward: forward):
    torch.manual_seed(0)
    layers, start, found = [Sharded(way) for _ in range(24)], leaf(128, 128), []

    for layer in layers:
        layer.forward = wrap(layer.forward)

    def step():
        with region:
            h = start
            for layer in layers:
                h = layer(h.sin() + h)
        loss = h.square().sum() + sum(layer.side for layer in layers if layer.side is not None)
        if way == "probe":
            found.extend(torch.autograd.grad(layers[3].probed, layers[3].probe, retain_graph=True))
        for left in reversed(range(backwards)):
            found.extend(torch.autograd.grad(loss, start, retain_graph=left > 0))

    return found, tensor_peak_of(step, "cpu")


@pytest.mark.parametrize("budget", [None, "40%"])
@pytest.mark.parametrize("backwards", [1, 2])
@pytest.mark.parametrize("way", ["resized", "assigned", "side loss"])
def test_only_the_states_between_layers_are_held(way, backwards, budget):
    expected, plain = observe(way, contextlib.nullcontext(), backwards=backwards)
    actual, peak = observe(way, rematerialize(memory_budget=budget), backwards=backwards)
    assert_same(actual, expected)
    assert peak <= (0.42 if budget else 0.35) * plain


@pytest.mark.parametrize("way", ["resized", "assigned"])
def test_a_checkpoint_inside_a_layer_runs_again_only_while_that_has_its_weights(way):
    expected, _ = observe(way, contextlib.nullcontext())
    actual, _ = observe(way, rematerialize(), wrap=checkpoint)
    assert_same(actual, expected)


def test_a_loss_that_needs_a_layer_before_its_weights_are_back_is_refused():
    with pytest.raises(CheckpointError, match="has not returned"):
        observe("probe", rematerialize())


def test_that_layer_can_be_kept():
    expected, _ = observe("probe", contextlib.nullcontext())
    assert_same(observe("probe", rematerialize(keep=Sharded))[0], expected)


def test_an_activation_that_is_freed_by_hand_is_not_awaited():
    def gradient(region):
        torch.manual_seed(0)
        h = start = leaf(64, 64)
        with region:
            for _ in range(40):
                spent = 2 * h
                h = h + (spent + 1).sin()
                spent.untyped_storage().resize_(0)
        return torch.autograd.grad(h.sum(), start)

    assert_same(gradient(rematerialize(block_size=3)), gradient(contextlib.nullcontext()))
