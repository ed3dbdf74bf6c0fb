"""A hook on a tensor that a step has left in a list is called, or the backward is refused."""

import concurrent.futures

import pytest
import torch

import checkpointing
from tests.oracle import grads, leaf, matches, refuses, rotation, scan_matches

LEFT = "left the loop's body"


def keeping(loop, which="inner"):
    def body(h):
        weight = w * 1
        inner = h @ weight
        new = inner + 0.1 * h.sin()
        if not checkpointing.is_recomputing():
            kept.append({"weight": weight, "inner": inner, "state": new}[which])
        return new

    w, kept = rotation(), []
    return w, loop(leaf(4), body, 8), kept


USES = {"hook": lambda t: t.register_hook(lambda g: 2 * g), "retain": lambda t: t.retain_grad()}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("which", ["weight", "inner", "state"])
@pytest.mark.parametrize("step", [0, 2, 4])
def test_a_hook_after_the_loop_is_refused(use, which, step):
    def scenario(loop):
        w, h, kept = keeping(loop, which)
        USES[use](kept[step])
        return grads(h.sum(), w)

    refuses(scenario, LEFT)


def test_a_hook_from_another_thread_is_refused():
    def scenario(loop):
        w, h, kept = keeping(loop)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(USES["hook"], kept[4]).result()
        return grads(h.sum(), w)

    refuses(scenario, LEFT)


@pytest.mark.parametrize("use", USES)
def test_a_hook_from_a_later_step_is_refused(use):
    def scenario(loop):
        def body(h):
            for earlier in kept[-1:]:
                USES[use](earlier)
            kept.append(h @ w)
            return kept[-1] + 0.1 * h.sin()

        w, kept = rotation(), []
        return grads(loop(leaf(4), body, 6).sum(), w)

    refuses(scenario, LEFT)


@pytest.mark.parametrize("call", ["grad", "backward"])
def test_a_gradient_with_respect_to_it_is_refused(call):
    def scenario(loop):
        _, h, kept = keeping(loop)
        if call == "grad":
            return torch.autograd.grad(h.sum(), kept[4], allow_unused=True)
        h.sum().backward(inputs=[kept[4]])
        return kept[4].grad

    refuses(scenario, LEFT)


def test_other_hooks_and_gradients_are_not_refused(schedule):
    def scenario(loop):
        w, h, kept = keeping(loop)
        USES["hook"](kept[4]).remove()
        for tensor in (w, h, later := h.sin()):
            USES["hook"](tensor)
        own = torch.autograd.grad(kept[4].square().sum(), kept[4])
        found = grads(later.sum(), w)
        USES["hook"](kept[4])
        return own, found

    matches(scenario, **schedule)


@pytest.mark.parametrize("use", USES)
def test_a_hook_in_a_graph_that_backward_reuses_is_called(use):
    def scenario(loop):
        w, h, kept = keeping(loop)
        USES[use](kept[7])
        return grads(h.sum(), w, *[kept[7]] * (use == "retain"))

    matches(scenario, block_size=3, checkpoint_last_iter=False)


@pytest.mark.parametrize("use", ["hook", "gradient"])
@pytest.mark.parametrize("which", ["left", "read", "unread"])
def test_under_torch_func(use, which):
    def scenario(scan):
        def loss(w):
            def step(h, x):
                kept[:] = [h @ w + x]
                new = kept[0].sin()
                return new, (new if which == "read" else h).cos()

            kept = []
            h, ys = scan(step, torch.ones(4), torch.randn(7, 4))
            total, tensor = h.sum() + ys.sum(), kept[0] if which == "left" else h
            if use == "gradient":
                return total * torch.autograd.grad(total, tensor, retain_graph=True)[0].sum()
            USES[use](tensor)
            return total

        return torch.func.grad(loss)(rotation())

    if which == "unread":
        scan_matches(scenario, block_size=3)
        return
    with pytest.raises(checkpointing.CheckpointError, match=LEFT if which == "left" else "a part"):
        scenario(checkpointing.scan)


@pytest.mark.host
def test_compiled_code_retains_a_gradient_while_a_loop_awaits_its_backward():
    def scenario(loop):
        def loss_of(h):
            (doubled := h * 2).retain_grad()
            return doubled.square().sum(), doubled

        torch.compiler.reset()
        loss, doubled = torch.compile(loss_of, backend="aot_eager")(keeping(loop)[1])
        loss.backward()
        return doubled.grad.clone()

    matches(scenario)
