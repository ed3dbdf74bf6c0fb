"""A computed tensor in the state stays the same object, however far away the body knows it."""

import weakref

import pytest
import torch
from torch import func
from torch.utils.weak import WeakIdKeyDictionary

import checkpointing
from tests.oracle import (
    assert_same,
    grads,
    leaf,
    matches,
    plain_loop,
    refuses,
    rotation,
    scan_matches,
    seeded,
)


def far_away(item):
    """The search for what a body names does not open a list of this length."""
    return [None] * 1000 + [item]


def by_id(tensor):
    known = {id(tensor)}
    return lambda other: id(other) in known


def by_weak_key(tensor):
    known = far_away(WeakIdKeyDictionary({tensor: 1}))
    return lambda other: other in known[-1]


def by_reference(tensor):
    known = far_away(tensor)
    return lambda other: other is known[-1]


KINDS = {"computed": lambda x: x * 2, "view": lambda x: x[:], "constant": lambda x: x.detach()[:]}


@pytest.mark.parametrize("recogniser", [by_id, by_weak_key, by_reference])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_handed_on", [True, False])
def test_an_initial_tensor_is_recognised(schedule, recogniser, kind, is_handed_on):
    def scenario(loop):
        def body(state):
            a, h = state
            return a if is_handed_on else a + w[0], h @ w + torch.sin(a * (1 + is_known(a)))

        w, x = rotation(), leaf(4)
        is_known = recogniser(start := KINDS[kind](x))
        h = loop((start, leaf(4)), body, 8)[1]
        return grads(h.sum(), w, x) if h.is_cpu else h  # Elsewhere a replay may be given a copy.

    matches(scenario, **schedule)


@pytest.mark.host
@pytest.mark.parametrize("is_handed_on", [True, False])
def test_an_initial_tensor_is_recognised_in_a_second_derivative(is_handed_on):
    def scenario(loop):
        def body(state):
            a, h = state
            return a if is_handed_on else a + w[0], h @ w + torch.sin(a * (1 + is_known(a)))

        w, x = rotation(), leaf(4)
        is_known = by_id(start := x.sin())
        h = loop((start, leaf(4)), body, 8)[1]
        (slope,) = torch.autograd.grad(h.square().sum(), x, create_graph=True)
        return grads(slope.square().sum(), w, x)

    matches(scenario)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("until", [1, 8])
def test_an_initial_tensor_that_is_also_captured_from_far_away(schedule, create_graph, until):
    def scenario(loop):
        def body(state):
            step, h = state
            return step + 1, h @ w + (known[-1].sin() if step < until else 0)

        w, x, seen = rotation(), leaf(4), []
        known = far_away(x @ w)
        known[-1].register_hook(lambda grad: seen.append(grad) or grad * 2)
        h = loop((0, known[-1]), body, 8)[1]
        return torch.autograd.grad(h.sum(), [w, x], create_graph=create_graph), seen

    if not (create_graph and "memory_budget" in schedule):
        matches(scenario, **schedule)


@pytest.mark.parametrize("steps", [1, 8])
def test_an_initial_tensor_that_only_the_first_step_uses_is_not_kept(steps):
    w, x = rotation(), leaf(4)
    alive = weakref.ref(start := x * 2)
    h = checkpointing.gradient_checkpointing(start, lambda h: h @ w, steps, 3)
    del start
    assert alive() is None
    assert_same(*(torch.autograd.grad(t.sum(), x) for t in (h, plain_loop(x * 2, w.T.mv, steps))))


def remembering(loop, recogniser, *, as_view=False):
    def body(h):
        new = torch.sin(h @ w) * (2 if latest[0](h) else 1)
        latest[0] = recogniser(new := new[:] if as_view else new)
        return new

    w, latest = rotation(), [lambda _: False]
    h = loop(leaf(4), body, 8)
    return h, latest[0](h)


@pytest.mark.parametrize("recogniser", [by_id, by_weak_key, by_reference])
@pytest.mark.parametrize("as_view", [False, True])
def test_a_step_and_the_caller_recognise_what_the_last_step_made(schedule, recogniser, as_view):
    matches(lambda loop: remembering(loop, recogniser, as_view=as_view), **schedule)


def test_a_replay_that_cannot_recognise_it_is_refused():
    refuses(lambda loop: grads(remembering(loop, by_reference)[0].sum()), "gave a different")


@pytest.mark.parametrize("kind", ["computed", "part", "constant"])
@pytest.mark.parametrize("until", [5, 8])
def test_an_initial_tensor_that_is_updated_in_place_is_recognised(schedule, kind, until):
    def scenario(loop):
        def body(state):
            step, h = state
            if not checkpointing.is_recomputing():
                answers.append(is_known(h))
            return step + 1, h.add_(w) if step < until else h + w

        w, x, answers = leaf(4), leaf(5), []
        base = x.detach().clone() if kind == "constant" else x * 2
        is_known = by_id(start := base[1:] if kind == "part" else base[1:].clone())
        h = loop((0, start), body, 8)[1]
        rest = base.square().sum() if until == 8 else 0
        return answers, h is start, start.detach(), grads(h.square().sum() + rest, w, x)

    matches(scenario, **schedule)


def test_the_last_state_that_the_body_has_left_in_an_attribute_is_the_result(schedule):
    def scenario(loop):
        def body(h):
            body.last = torch.sin(h @ w)
            return body.last

        w = rotation()
        h = loop(leaf(4), body, 8)
        body.last.register_hook(lambda grad: grad * 2)
        return grads(h.sum() + body.last.square().sum(), w)

    matches(scenario, **schedule)


def with_a_backward(fn):
    def run(x):
        return torch.autograd.grad(func.vmap(fn)(x.requires_grad_()).sum(), x)

    return run


TRANSFORMS = [lambda fn: lambda x: func.vjp(fn, x)[0], func.jacfwd, func.vmap]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("recogniser", [by_id, by_weak_key])
@pytest.mark.parametrize("is_in_place", [False, True])
def test_state_is_recognised_under_a_transform(transform, recogniser, is_in_place):
    def scenario(loop):
        def run(x):
            def body(h):
                factor = 1.1 if latest[0](h) else 0.5
                new = h.mul_(factor) if is_in_place else torch.sin(h * factor)
                latest[0] = recogniser(new)
                return new

            latest = [recogniser(start := x * 2)]
            h = loop(start, body, 8)
            return h * (1 + latest[0](h))

        return transform(run)(torch.randn(4))

    matches(scenario)


def test_a_leaf_stays_a_leaf_under_a_transform():
    def scenario(loop):
        body = lambda s: (s[0], torch.sin(s[1] + s[0] * (1 + s[0].is_leaf + is_known(s[0]))))

        def loss(p):
            nonlocal is_known
            is_known = by_id(p)
            return loop((p, torch.ones(4)), body, 8)[1].sum()

        is_known = None
        return func.grad(loss)(torch.randn(4))

    matches(scenario)


@pytest.mark.parametrize("transform", [func.grad, with_a_backward])
def test_an_initial_tensor_that_is_captured_from_far_away_under_a_transform(transform):
    def scenario(loop):
        def loss(x):
            known = far_away(x.cos())
            return loop(known[-1], lambda h: torch.sin(h + known[-1]), 8).sum()

        return transform(loss)(torch.randn(3, 4))

    matches(scenario)


@pytest.mark.parametrize("transform", [func.grad, with_a_backward])
@pytest.mark.parametrize("source", ["captured", "initial"])
@pytest.mark.parametrize("updated", ["result", "base"])
def test_an_update_of_a_view_or_its_base_is_refused_under_a_transform(transform, source, updated):
    def loss(x):
        base = x * 1
        body = (lambda _: base[1:]) if source == "captured" else torch.t
        start = torch.ones(3) if source == "captured" else base
        view = checkpointing.gradient_checkpointing(start, body, 7, 3)
        (view if updated == "result" else base).mul_(2)
        return view.square().sum() + base.sum()

    with pytest.raises(RuntimeError, match=r"inplace|in place"):
        transform(loss)(torch.randn(3, 4))


def test_a_failure_leaves_an_updated_initial_tensor_tied_to_its_base():
    def scenario(loop):
        base = leaf(5) * 2
        with pytest.raises(ZeroDivisionError):
            loop((4, start := base[1:]), lambda s: (s[0] - 1, s[1].mul_(1 / s[0])), 8)
        return start._base is base, base.detach()

    assert_same(*(seeded(scenario, f) for f in (checkpointing.gradient_checkpointing, plain_loop)))


@pytest.mark.parametrize("transform", [func.grad, func.jacfwd, with_a_backward])
@pytest.mark.parametrize("steps", [1, 7])
def test_a_y_that_is_the_received_state_and_was_updated_earlier(transform, steps):
    def scenario(scan):
        def step(h, x):
            h = h.mul_(2).mul_(2) if steps == 1 else h
            return h.sin().mul(x).add_(1), h

        def loss(x):
            return scan(step, (x * 2).add_(1).add_(1), torch.ones(steps))[1].sum()

        return transform(loss)(torch.randn(3, 4))

    scan_matches(scenario, block_size=3)


@pytest.mark.parametrize("at", [0, 4])
def test_an_initial_tensor_that_the_body_detaches_in_place(schedule, at):
    def scenario(loop):
        def body(state):
            step, a, h = state
            return step + 1, a.detach_() if step == at else a, torch.sin(h @ w + a)

        w, x = rotation(), leaf(4)
        h = loop((0, start := x * 1, leaf(4)), body, 7)[2]
        return start.requires_grad, grads(h.sum(), w, x)

    matches(scenario, **schedule)


def test_an_initial_tensor_that_the_body_transposes_in_place(schedule):
    def scenario(loop):
        x = leaf(2, 3)
        h = loop(x * 1, lambda h: h.t_().mul_(1.1), 8)
        return h.detach(), grads(h.cumsum(0).square().sum(), x)

    matches(scenario, **schedule)


def test_a_hook_that_the_first_step_puts_on_its_state_is_registered_once(schedule):
    def scenario(loop):
        def body(h):
            h.register_hook(lambda grad: grad * 1.1)
            return torch.sin(h @ w)

        w, x = rotation(), leaf(4)
        return grads(loop(start := x * 1, body, 7).sum() + start.sum(), w, x)

    matches(scenario, **schedule)


@pytest.mark.parametrize("options", [{"checkpoints": 3}, {"memory_budget": "1GB"}], ids=str)
def test_an_inner_loop_of_the_kept_steps_captures_the_final_state(options):
    def scenario(loop):
        w = leaf(4)

        def body(state):
            h = state[0] + 0.1 * (state[0] * w).sin()
            return h, checkpointing.gradient_checkpointing(state[1], lambda c: c + (c * h).sin(), 3)

        return grads(sum(loop((leaf(4), leaf(4)), body, 5)).square().sum(), w)

    matches(scenario, **options)
