"""Hooks fire as often as in the plain loop, and see the same gradients."""

import functools

import pytest
import torch
from torch import nn
from torch.autograd.graph import register_multi_grad_hook

import checkpointing
from tests.oracle import grads, leaf, matches, refuses, rotation, scan_matches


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


@pytest.mark.parametrize("start", ["leaf", "computed"])
@pytest.mark.parametrize("step", [0, 5])
def test_hook_that_the_body_puts_on_an_initial_tensor(schedule, start, step):
    def scenario(loop):
        def body(state):
            t, a, h = state
            if t == step:
                a.register_hook(lambda g: seen.append(g) or clip(g))
            return t + 1, a, h @ w + torch.sin(a)

        w, x, seen = rotation(), leaf(4), []
        a = x if start == "leaf" else x * 1
        a.register_hook(lambda g: seen.append(g) or 2 * g)
        h = loop((0, a, leaf(4)), body, 9)[2]
        return grads(h.sum() + a.square().sum(), x), seen

    matches(scenario, **schedule)


@pytest.mark.parametrize("wanted", ["inputs", "result"])
def test_hooks_on_the_result_run_in_the_order_of_registration(options, wanted):
    def scenario(loop):
        def body(h):
            h = h @ w
            h.register_hook(clip)
            return h

        w, x = rotation(), leaf(4)
        h = loop(x, body, 20)
        h.register_hook(lambda g: g * 5)
        h.register_hook(lambda g: g * 7).remove()
        return grads(h.sum(), x) if wanted == "inputs" else torch.autograd.grad(h.sum(), h)

    matches(scenario, **options)


@pytest.mark.parametrize("uses_it", [True, False])
def test_hook_on_a_result_that_another_result_is_computed_from(options, uses_it):
    def scenario(loop):
        def body(state):
            c = state[0] @ w + 0.1 * state[1]
            return c, torch.sin(c)

        w, seen = rotation(), []
        c, h = loop((leaf(4), leaf(4)), body, 20)
        c.register_hook(lambda g: seen.append(g) or clip(g))
        c.retain_grad()
        return grads(h.sum() + (c.square().sum() if uses_it else 0), w, c), seen

    matches(scenario, **options)


def test_hook_on_a_result_that_is_also_a_y():
    def scenario(scan, create_graph=False):
        w = rotation()
        h, ys = scan(lambda h, x: (h @ w + x,) * 2, leaf(4), torch.randn(10, 4))
        h.register_hook(clip)
        return torch.autograd.grad(h.sum() + ys.sin().sum(), w, create_graph=create_graph)

    scan_matches(scenario)
    with pytest.raises(checkpointing.CheckpointError, match="only a part"):
        scenario(checkpointing.scan, create_graph=True)


def test_hook_on_a_result_after_an_update_in_place():
    def scenario(scan):
        w = rotation()
        h, ys = scan(lambda h, x: (h @ w + x, h.sin()), leaf(4), torch.randn(10, 4))
        h.mul_(3).register_hook(clip)
        return grads(h.sum() + ys.sum(), w)

    scan_matches(scenario)


@pytest.mark.parametrize("which", ["input", "inner", "output"])
def test_retain_grad_in_the_body(options, which):
    def scenario(loop):
        def body(h):
            inner = h @ w
            new = inner + 0.1 * torch.sin(h)
            tensor = {"input": h, "inner": inner, "output": new}[which]
            tensor.retain_grad()
            if not checkpointing.is_recomputing():
                kept.append(tensor)
            return new

        w, kept = rotation(), []
        h = loop(leaf(4) * 1, body, 20)
        return grads(h.sum(), w, *kept, *[h] * (which == "output")), h.retains_grad

    matches(scenario, **options)


@pytest.mark.parametrize("options", [{}, {"static": True}, {"checkpoints": 2}], ids=str)
@pytest.mark.parametrize("through", ["y", "state", "nothing"])
def test_a_gradient_with_respect_to_a_result_is_whole_or_refused(through, options):
    def scenario(scan):
        def step(state, x):
            h = torch.sin(state[0] @ w + x)
            reads = lambda name: h if through == name else state[0]
            return (h, state[1] + reads("state")), reads("y").square()

        w = rotation()
        (h, total), ys = scan(step, (leaf(4), torch.zeros(4)), torch.randn(12, 4))
        return torch.autograd.grad(h.sum() + total.sum() + ys.sum(), h)

    if through == "nothing":
        scan_matches(scenario, **options)
    else:
        with pytest.raises(checkpointing.CheckpointError, match="through another result"):
            scan_matches(scenario, **options)


def test_a_result_that_no_y_reads_keeps_its_hook_in_a_second_derivative():
    def scenario(scan):
        w = rotation()
        h, ys = scan(lambda h, x: (torch.sin(h @ w + x), h.square()), leaf(4), torch.randn(9, 4))
        h.register_hook(lambda grad: 2 * grad)
        return torch.autograd.grad(h.sum() + ys.sum(), w, create_graph=True)

    scan_matches(scenario)


def test_a_hook_of_the_body_that_is_removed_before_backward_is_refused():
    handles = []
    body = lambda h: handles.append((h := h.sin()).register_hook(clip)) or h * 2
    out = checkpointing.gradient_checkpointing(leaf(4), body, 9)
    handles[2].remove()
    with pytest.raises(checkpointing.CheckpointError, match="was removed after the loop"):
        out.sum().backward()


def also_a_y(scan, give_hook, *, uses_it=True, create_graph=False):
    w = rotation()
    h, ys = scan(lambda h, x: (h @ w + x,) * 2, leaf(4), torch.randn(10, 4))
    give_hook(h, seen := [])
    loss = ys.sin().sum() + (h.sum() if uses_it else 0)
    return torch.autograd.grad(loss, w, create_graph=create_graph), seen


@pytest.mark.parametrize("uses_it", [True, False])
def test_an_operator_as_the_hook_of_a_result_that_is_also_a_y(uses_it):
    give_hook = lambda h, _: h.register_hook(functools.partial(torch.clamp, min=-0.3, max=0.3))
    scan_matches(lambda scan: also_a_y(scan, give_hook, uses_it=uses_it))


OBSERVERS = {
    "keeps": lambda h, seen: h.register_hook(seen.append),
    "reads": lambda h, seen: h.register_hook(lambda grad: seen.append(grad.sum().item())),
    "all": lambda h, seen: register_multi_grad_hook([h], seen.extend),
}


@pytest.mark.parametrize("uses_it", [True, False])
@pytest.mark.parametrize("name", OBSERVERS)
def test_a_hook_that_would_observe_a_part_of_the_gradient_is_refused(name, uses_it):
    create_graph = name in ("keeps", "reads")
    with pytest.raises(checkpointing.CheckpointError, match="only a part"):
        also_a_y(checkpointing.scan, OBSERVERS[name], uses_it=uses_it, create_graph=create_graph)


@pytest.mark.parametrize("uses_it", [True, False])
@pytest.mark.parametrize("create_graph", [True, False])
def test_a_hook_of_pytorch_that_ignores_the_gradient_is_called(uses_it, create_graph):
    def give_hook(h, seen):
        register_multi_grad_hook([h], lambda found: seen.append(found[0].shape))

    scan_matches(lambda scan: also_a_y(scan, give_hook, uses_it=uses_it, create_graph=create_graph))


def second_derivative_with_a_hook(loop, last):
    w = rotation()
    h = loop(leaf(4), lambda h: last(h @ w), 7)
    h.register_hook(lambda grad: 2 * grad)
    (slope,) = torch.autograd.grad(h.square().sum(), w, create_graph=True)
    return grads(slope.square().sum(), w)


def test_a_hook_on_a_result_that_the_last_step_has_saved_is_refused_in_a_second_derivative():
    matches(lambda loop: second_derivative_with_a_hook(loop, torch.sin))
    refuses(lambda loop: second_derivative_with_a_hook(loop, torch.tanh), "only a part")


@pytest.mark.parametrize("schedule", [{}, {"memory_budget": "1GB"}, {"checkpoints": 40}], ids=str)
@pytest.mark.parametrize("way", ["static", "compile"])
@pytest.mark.parametrize("place", [0, 1, 6])
@pytest.mark.parametrize("through", ["y", "state"])
def test_a_hook_on_a_result_of_static_steps(through, place, way, schedule, compiled_graphs):
    """The state is a delay line, which is longer than the steps that are inspected."""

    def scenario(scan):
        w, line = leaf(4), tuple(leaf(4) for _ in range(7))

        def step(line, x):
            new = line[0] + 0.3 * (line[1] * w + x).sin()
            return (new, *line[:-1]), new.square().sum()

        line, ys = scan(step, line, torch.randn(20, 4))
        line[place].register_hook(lambda grad: 3 * grad)
        other = ys.sum() if through == "y" else line[0].sum()
        return grads(line[place].square().sum() + other, w)

    options = {way: True, **schedule}
    if way == "compile" and (place or through == "y"):
        with pytest.raises(checkpointing.CheckpointError, match="only a part"):
            scan_matches(scenario, **options)
    else:
        scan_matches(scenario, **options)


def test_retain_grad_on_the_way_to_a_leaf_that_the_step_has_made():
    def scenario(loop):
        def body(h):
            (made := torch.ones(4).requires_grad_().sin()).retain_grad()
            kept.extend([] if checkpointing.is_recomputing() else [made])
            return h * made

        kept = []
        loop(leaf(4), body, 5).sum().backward()
        return [tensor.grad for tensor in kept]

    matches(scenario)
