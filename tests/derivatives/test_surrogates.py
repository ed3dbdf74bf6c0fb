"""Which backward adds which surrogate loss."""

import functools

import pytest
import torch

from checkpointing import SurrogateLoss, gradient_checkpointing, scan, surrogate_loss, while_loop
from tests.derivatives.test_transforms import TRANSFORMS, batched
from tests.oracle import assert_same, leaf, plain_loop, plain_scan, rotation, scan_matches, seeded

pytestmark = pytest.mark.filterwarnings("ignore:memory_budget does not bound")

OPTIONS = [{"block_size": 3}, {"checkpoints": 2}, {"memory_budget": "1GB"}, {"static": True}]


def penalty(h):
    return 0.3 * h.cos().sum()


def eager(h):
    return surrogate_loss(penalty, h)


def lazy(h):
    return SurrogateLoss.apply(lambda state: penalty(state[0]), h)[0]


def derivatives(loss, tensors, order, *, again):
    """With `again`, each later backward also passes through the loss itself."""
    found, first = [], loss
    for remaining in reversed(range(order)):
        found.append(torch.autograd.grad(loss, tensors, create_graph=remaining > 0))
        loss = sum(torch.sin(0.1 * slope).sum() for slope in found[-1]) + (first if again else 0)
    return found


def on_y(add, cell, h):
    h = cell(h)
    return h, add(h)


def on_received(add, cell, h):
    h = add(h)
    return cell(h), h


def on_returned(add, cell, h):
    h = cell(h)
    return add(h), h


def twice(add, cell, h):
    h = cell(add(h))
    return h, add(2 * h)


LOSSES = {
    "linear": lambda h, ys: h.sum() + ys.sum(),
    "square of the state": lambda h, ys: h.square().sum() + ys.sum(),
    "square of the ys": lambda h, ys: h.sum() + ys.square().sum(),
}


@pytest.mark.parametrize("place", [on_y, on_received, on_returned, twice])
@pytest.mark.parametrize("add", [eager, lazy])
@pytest.mark.parametrize("loss", LOSSES)
def test_each_backward_adds_the_terms_that_it_passes(place, add, loss):
    def scenario(scan):
        w, h = rotation(), leaf(4)
        step = lambda h, x: place(add, lambda h: torch.sin(h @ w + x), h)
        total = LOSSES[loss](*scan(step, h, torch.randn(7, 4)))
        return derivatives(total, [w, h], 3, again=again)

    for again in (False, True):  # noqa: B007
        scan_matches(scenario, block_size=3)


@pytest.mark.parametrize("options", [*OPTIONS, {"compile": True, "block_size": 20}], ids=str)
def test_a_plain_backward_after_one_with_a_graph(options, compiled_graphs):
    def scenario(scan):
        w, h = rotation(), leaf(4)
        step = lambda h, x: twice(eager, lambda h: torch.sin(h @ w + x), h)
        loss = scan(step, h, torch.randn(14, 4))[1].sum()
        (slope,) = torch.autograd.grad(loss, w, create_graph=True)
        losses = [loss, slope.square().sum(), loss + slope.square().sum()] * 2
        return [torch.autograd.grad(one, [w, h], retain_graph=True) for one in losses]

    scan_matches(scenario, **options)


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("again", [False, True])
def test_terms_of_an_inner_loop(order, again):
    def scenario(scan):
        def step(h, xs):
            h, ys = scan(lambda h, x: twice(eager, lambda h: torch.sin(h @ w + x), h), h, xs)
            return h, eager(ys.sum(0))

        w, h = rotation(), leaf(4)
        loss = scan(step, h, torch.randn(3, 3, 4))[1].sum()
        return derivatives(loss, [w, h], order, again=again)

    scan_matches(scenario, block_size=2)


def test_a_gradient_in_the_body_adds_its_term_in_every_replay():
    def scenario(scan):
        def step(h, x):
            inner = torch.sin(eager(h) @ w + x).sum()
            return h - 0.3 * torch.autograd.grad(inner, h, create_graph=True)[0], h

        w, h = rotation(), leaf(4)
        loss = scan(step, h, torch.randn(5, 4))[1].sin().sum()
        return derivatives(loss, [w, h], 2, again=True)

    scan_matches(scenario, block_size=2)


def loss_of_the_ys(w, xs, *, add=None, **options):
    """Without `add`, it is the plain loop, and the terms are added to its loss."""

    def step(state, x):
        state["h"] = h = torch.sin(state["h"] @ w + x)
        if add is None:
            return state, h.square().sum() + penalty(h)
        state["h"] = add(h)
        return state, h.square().sum()

    return (scan if add else plain_scan)(step, {"h": xs[0]}, xs, **options)[1].sum()


@pytest.mark.parametrize("add", [eager, lazy])
@pytest.mark.parametrize("options", [*OPTIONS, {"block_size": 0}, {"reverse": True}], ids=str)
@pytest.mark.parametrize("length", [1, 7])
def test_term_on_the_last_state_when_the_loss_uses_only_the_ys(add, options, length):
    w, xs = rotation(), leaf(length, 4)
    losses = [loss_of_the_ys(w, xs, add=one, **options) for one in (add, None)]
    assert_same(*(torch.autograd.grad(loss, [w, xs]) for loss in losses))


@pytest.mark.parametrize("add", [eager, lazy])
@pytest.mark.parametrize("options", [*OPTIONS, {"block_size": 0}, {"stack": False}], ids=str)
@pytest.mark.parametrize("change", [lambda h: h + h.sin(), lambda h: h.mul_(1.1)])
def test_term_on_what_the_last_state_is_computed_from(add, options, change):
    def step(h, x, *, explicit=False):
        h = torch.sin(h @ w + x)
        if explicit:
            return change(h.clone()), h.square().sum() + penalty(h)
        return change(add(h).clone()), h.square().sum()

    w, xs = rotation(), leaf(7, 4)
    actual = scan(step, xs[0], xs, **options)[1]
    expected = plain_scan(functools.partial(step, explicit=True), xs[0], xs)[1]
    assert_same(*(torch.autograd.grad(sum(ys), [w, xs]) for ys in (actual, expected)))


@pytest.mark.parametrize("has_total", [False, True])
def test_a_hook_on_the_last_state_when_the_y_is_computed_from_its_term(has_total):
    def scenario(scan):
        def step(state, x):
            h = eager(new := state[0] @ w + x)
            return (h, state[1] + (new.sum() if has_total else 0)), h.sin()

        w = rotation()
        (h, total), ys = scan(step, (leaf(4), 0), torch.randn(7, 4))
        h.register_hook(lambda grad: 2 * grad)
        return torch.autograd.grad(h.sum() + ys.sum() + total, w)

    scan_matches(scenario, block_size=3)


def test_term_on_the_last_state_of_a_compiled_loop(compiled_graphs):
    w, xs = rotation(), leaf(14, 4)
    losses = [loss_of_the_ys(w, xs, add=one, compile=True, block_size=20) for one in (eager, None)]
    assert_same(*(torch.autograd.grad(loss, [w, xs]) for loss in losses))
    assert compiled_graphs


@pytest.mark.parametrize("name", ["grad", "vmap of grad", "backward of vmap", "hessian"])
@pytest.mark.parametrize("size", [0, 3])
def test_term_on_the_last_state_under_a_transform(name, size):
    w, xs, run = rotation(), torch.randn(3, 8, 4), TRANSFORMS[name]
    if name == "backward of vmap":
        run = lambda f, w, xs: torch.autograd.grad(batched(f)(w, xs).sum(), w)
    losses = [functools.partial(loss_of_the_ys, add=one, block_size=size) for one in (eager, None)]
    assert_same(*(run(loss, w, xs) for loss in losses))


@pytest.mark.parametrize("reads", ["received", "returned"])
@pytest.mark.parametrize("front", ["repeat", "while"])
def test_term_on_the_last_state_when_the_loss_is_a_sum_in_the_state(reads, front):
    def body(state, *, explicit=False):
        count, h, total = state
        new = torch.sin(h @ w)
        total = total + (h if reads == "received" else new).square().sum()
        return (
            (count + 1, new, total + penalty(new)) if explicit else (count + 1, eager(new), total)
        )

    w, h = rotation(), leaf(4)
    if front == "repeat":
        actual = gradient_checkpointing((0, h, 0), body, 7, block_size=3)
    else:
        actual = while_loop(lambda state: state[0] < 7, body, (0, h, 0))
    expected = plain_loop((0, h, 0), functools.partial(body, explicit=True), 7)
    assert_same(*(torch.autograd.grad(state[2], [w, h]) for state in (actual, expected)))


def test_terms_on_a_part_of_the_state_that_the_loss_ignores_stay_out():
    def scenario(loop):
        w, a, b = rotation(), leaf(4), leaf(4)
        out = loop((a, b), lambda s: (eager(torch.sin(s[0] @ w)), torch.sin(s[1] @ w)), 7)
        return torch.autograd.grad(out[1].sum(), [w, a, b], allow_unused=True)

    assert_same(seeded(scenario, gradient_checkpointing), seeded(scenario, plain_loop))


def test_a_term_on_the_received_state_is_added_only_through_its_result():
    def scenario(scan):
        def step(state, x):
            h, context = surrogate_loss(lambda s: penalty(s[0] * s[1]), state)
            return (torch.sin(h @ w + context + x), context), state[0]

        w, start = rotation(), (leaf(4), leaf(4))
        ys = scan(step, start, torch.randn(7, 4))[1]
        return torch.autograd.grad(ys.square().sum(), [w, *start])

    scan_matches(scenario, block_size=3)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_listed_y_adds_no_surrogate_loss_of_a_later_step(reverse):
    w, h = leaf(4), torch.ones(4)
    step = lambda h, _: (h := surrogate_loss(torch.sum, torch.sin(h * w)), h)
    ys = scan(step, h, length=9, stack=False, reverse=reverse)[1]
    plain = plain_loop(h, lambda h: step(h, None)[0], 4)
    assert_same(*(torch.autograd.grad(y.sum(), w) for y in (ys[5 if reverse else 3], plain)))
