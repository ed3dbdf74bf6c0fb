"""Derivatives of gradients."""

import weakref

import pytest
import torch

from checkpointing import CheckpointError, SurrogateLoss, gradient_checkpointing, surrogate_loss
from tests.oracle import leaf, matches, rotation, scan_matches

pytestmark = pytest.mark.filterwarnings("ignore:memory_budget does not bound")


def derivatives(loss, tensors, order):
    found = []
    for remaining in reversed(range(order)):
        found.append(torch.autograd.grad(loss, tensors, create_graph=remaining > 0))
        loss = sum(torch.sin(0.1 * slope).sum() for slope in found[-1])
    return found, torch.rand(2)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("order", [2, 3])
def test_dropout_and_a_captured_non_leaf(schedule, order):
    def scenario(loop):
        w, h = rotation(), leaf(4)
        context = w.sum(0)
        out = loop(h, lambda h: torch.sin(h @ w + torch.dropout(context, 0.5, True)), 7)
        return derivatives(out.square().sum(), [w, h], order)

    matches(scenario, **schedule)


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("reverse", [False, True])
def test_xs_and_ys(order, reverse):
    def scenario(scan):
        w, h, xs = rotation(), leaf(4), leaf(7, 4)
        _, ys = scan(lambda h, x: (torch.sin(h @ w + x), h * x), h, xs, reverse=reverse)
        return derivatives(ys.square().sum(), [w, h, xs], order)

    scan_matches(scenario, block_size=3)


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("lazy", [False, True])
def test_surrogate_losses(order, lazy):
    def add(h):
        if lazy:
            return SurrogateLoss.apply(lambda state: state[0].cos().sum(), h)[0]
        return surrogate_loss(lambda h: h.cos().sum(), h)

    def scenario(loop):
        w, h = rotation(), leaf(4)
        out = loop(h, lambda h: torch.sin(add(h) @ w), 7)
        return derivatives(out.square().sum(), [w, h], order)

    matches(scenario)


@pytest.mark.parametrize("order", [2, 3])
def test_inner_scan_over_a_captured_sequence(order):
    def scenario(scan):
        w, h, sequence = rotation(), leaf(4), leaf(3, 4)
        outer = lambda h, x: (scan(lambda g, x: (torch.sin(g @ w + x), g), h + x, sequence)[0], h)
        out, _ = scan(outer, h, torch.randn(3, 4))
        return derivatives(out.square().sum(), [w, h, sequence], order)

    scan_matches(scenario, block_size=2)


def test_captured_tensor_whose_trace_is_overwritten():
    def scenario(loop):
        w, ignored, h = rotation(), leaf(4), leaf(4)
        body = lambda s: (s[0] + 1, torch.sin(s[1] @ w), ignored * 2 if s[0] == 1 else s[1])
        return derivatives(loop((0, h, h), body, 4)[2].sum(), [w, h], 2)

    matches(scenario, memory_budget="1GB")


def test_weight_hook_fires_once_in_each_backward():
    def scenario(loop):
        w, seen = rotation(), []
        w.register_hook(lambda grad: seen.append(grad.detach()))
        return derivatives(loop(leaf(4), lambda h: torch.sin(h @ w), 7).sum(), [w], 2), seen

    matches(scenario)


def test_hook_in_the_body_is_refused():
    def body(h):
        h.register_hook(torch.tanh)
        return torch.sin(h)

    h = leaf(4)
    with pytest.raises(CheckpointError, match="registers a tensor hook"):
        derivatives(gradient_checkpointing(h, body, 7).sum(), [h], 2)


def test_second_derivative_holds_few_steps_at_a_time():
    w, alive, peak = rotation(), weakref.WeakSet(), []

    def body(h):
        h = torch.tanh(h @ w)
        alive.add(h.untyped_storage())
        peak.append(len(alive))
        return h

    derivatives(gradient_checkpointing(leaf(4), body, 400, block_size=20).sum(), [w], 2)
    assert max(peak) <= 20 + 20 + 5
