"""Hooks fire as often as in the plain loop, and see the same gradients."""

import pytest
import torch
from torch import nn

import checkpointing
from tests.oracle import grads, leaf, matches, rotation, scan_matches


def clip(grad):
    return grad.clamp(-0.3, 0.3)


@pytest.mark.parametrize("where", ["input", "output"])
@pytest.mark.parametrize("options", [{"block_size": 3}, {"checkpoints": 2}], ids=str)
def test_clipping_the_gradient_of_a_state_that_is_also_a_y(where, options):
    def scenario(scan):
        w, h, seen = rotation(), leaf(4), []

        def step(h, x):
            new = torch.sin(h @ w + x)
            (h if where == "input" else new).register_hook(lambda g: seen.append(g) or clip(g))
            return new, new

        return grads(scan(step, h, torch.randn(10, 4))[1].sum(), w, h), seen

    scan_matches(scenario, **options)


def test_hook_that_the_body_puts_on_a_weight(schedule):
    def scenario(loop):
        w, seen = rotation(), []

        def body(h):
            w.register_hook(lambda g: seen.append(g) or 0.9 * g)
            return torch.sin(h @ w)

        return grads(loop(leaf(4), body, 7).sum(), w), seen

    matches(scenario, **schedule)


def test_hooks_and_retained_gradients_of_the_initial_state_and_the_result(schedule):
    def scenario(loop):
        w, source, seen = rotation(), leaf(4), []
        h = source * 1
        out = loop(h, lambda g: torch.sin(g @ w + h), 7)
        for tensor in (h, out):
            tensor.retain_grad()
            tensor.register_hook(lambda g: seen.append(g) or clip(g))
        return grads(out.sum(), w, source, h, out), seen

    matches(scenario, **schedule)


def test_hooks_behind_an_ignored_result_stay_silent(schedule):
    def scenario(loop):
        w, ignored, source, seen = rotation(), rotation(), leaf(4), []
        context = source.exp()
        for tensor in (ignored, source, context):
            tensor.register_hook(seen.append)
        ignored.register_post_accumulate_grad_hook(seen.append)
        body = lambda s: (torch.sin(s[0] @ w), torch.sin(s[1] @ ignored + context))
        return grads(loop((leaf(4), leaf(4)), body, 7)[0].sum(), w, ignored, source), seen

    matches(scenario, **schedule)


def test_hook_of_a_captured_result_that_is_not_asked_for(schedule):
    def scenario(loop):
        w, h, seen = leaf(4), leaf(4), []
        w.register_hook(seen.append)
        return torch.autograd.grad(loop(h, lambda h: w, 2).sum(), h, allow_unused=True), seen

    matches(scenario, **schedule)


def test_module_and_accumulation_hooks(schedule):
    def scenario(loop):
        cell, seen, sums = nn.Linear(4, 4), [], []
        cell.register_full_backward_hook(lambda _, inputs, outputs: seen.append(outputs[0]))
        cell.weight.register_post_accumulate_grad_hook(lambda w: sums.append(w.grad.clone()))
        out = loop(leaf(4), lambda h: h + torch.sin(cell(h)), 7)
        return grads(out.sum(), cell.bias), seen, sums

    matches(scenario, **schedule)


@pytest.mark.parametrize("block_size", [1, 3])
def test_inner_gradient_by_a_tensor_that_the_step_before_hooked_is_refused(block_size):
    def body(h):
        h = h - 0.1 * torch.autograd.grad(h.cos().sum(), h, create_graph=True)[0]
        h.register_hook(torch.tanh)
        return h

    with pytest.raises(checkpointing.CheckpointError, match="has a hook from before"):
        checkpointing.gradient_checkpointing(leaf(4), body, 6, block_size)
