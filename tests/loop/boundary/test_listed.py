"""With `stack=False`, the `y`s behave as the tensors that the steps have returned."""

import functools

import pytest
import torch

from checkpointing import CheckpointError, scan
from tests.oracle import assert_same, grads, leaf, rotation, seeded

OPTIONS = [{"block_size": 3}, {"checkpoints": 2}, {"memory_budget": "1GB"}, {"block_size": 0}]


@pytest.fixture(params=OPTIONS, ids=str)
def options(request):
    return request.param


def plainly(step, h, xs):
    ys = []
    for x in xs:
        h, y = step(h, x)
        ys.append(y)
    return h, ys


def list_matches(scenario, **options):
    ours = functools.partial(scan, stack=False, **options)
    assert_same(seeded(scenario, ours), seeded(scenario, plainly))


@pytest.mark.parametrize("rows", [8, 1000], ids=["small", "large"])
@pytest.mark.parametrize("kind", ["computed", "constant", "detached", "initial"])
@pytest.mark.parametrize("updated", ["y", "base"])
def test_a_view_of_a_tensor_from_outside(options, rows, kind, updated):
    def scenario(scan):
        def step(state, t):
            source = state if kind == "initial" else table
            return state, source.detach()[t] if kind == "detached" else source[t][1:]

        x, gain = leaf(rows, 4), leaf()
        table = x.detach().clone() if kind == "constant" else x * 1
        ys = scan(step, table if kind == "initial" else None, range(7))[1]
        (ys[4] if updated == "y" else table).mul_(3 if kind == "detached" else gain)
        return grads(table.sin().sum() + sum(y.square().sum() for y in ys), x, gain)

    list_matches(scenario, **options)


def test_a_view_of_a_captured_tensor_that_is_also_the_state(options):
    def scenario(scan):
        x, gain = leaf(8, 4), leaf()
        table = x * 1
        ys = scan(lambda _, t: (table[t],) * 2, None, range(7))[1]
        table.mul_(gain)
        return grads(sum(y.square().sum() for y in ys), x, gain)

    list_matches(scenario, **options)


def test_a_small_slice_keeps_no_more_memory_alive():
    ys = scan(lambda h, _: (h.sin(), h.cos()[:2]), leaf(4000), length=7, stack=False)[1]
    assert all(y.untyped_storage().nbytes() == y.nbytes for y in ys)


def test_a_view_that_cannot_be_tied_to_its_base_is_read_only():
    table = leaf(1000, 4) * 1
    ys = scan(lambda h, x: (h, x), None, table, stack=False)[1]
    with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
        ys[4].mul_(2)


def test_a_y_that_is_a_captured_tensor_a_new_leaf_or_the_final_state(options):
    def scenario(scan):
        def step(h, _):
            nudge = torch.zeros(4, requires_grad=True)
            return (new := torch.sin(h @ w + nudge)), (w, nudge, new)

        w = rotation()
        h, ys = scan(step, leaf(4), range(7))
        return ys[2][0] is w, ys[-1][2] is h, grads(h.sum(), w, *(y[1] for y in ys))

    list_matches(scenario, **options)


def states(scan, which):
    def step(h, _):
        inner = h @ w
        new = inner + 0.1 * h.sin()
        new.register_hook(lambda grad: grad.clamp(-2, 2)) if which == "hooked" else None
        return new, {"received": h, "inner": inner, "output": new.cos()}.get(which, new)

    w = rotation()
    h, ys = scan(step, leaf(4) * 1, range(8))
    return w, ys, h.sum() + ys[1].sin().sum() + ys[3].square().sum()


@pytest.mark.parametrize("which", ["received", "inner", "returned", "hooked", "output"])
def test_hooks_and_retained_gradients_are_whole(options, which):
    def scenario(scan):
        (w, ys, loss), seen = states(scan, which), {}
        for number, y in enumerate(ys):
            y.register_hook(lambda grad, n=number: seen.update({n: grad}) or grad * 1.1)
            y.retain_grad()
        return grads(loss, w, *ys), seen

    list_matches(scenario, **options)


@pytest.mark.parametrize("which", ["received", "inner", "returned"])
def test_a_gradient_that_would_miss_the_later_steps_is_refused(which):
    _, ys, loss = states(functools.partial(scan, stack=False), which)
    with pytest.raises(CheckpointError, match="through another result"):
        torch.autograd.grad(loss, ys[3])


def test_a_gradient_with_respect_to_a_y_that_nothing_reads(options):
    def scenario(scan):
        _, ys, loss = states(scan, "output")
        return torch.autograd.grad(loss, ys[3])

    list_matches(scenario, **options)


@pytest.mark.parametrize("is_transformed", [False, True])
def test_a_y_keeps_its_attributes_and_may_occur_twice(is_transformed):
    def scenario(scan):
        def loss(w):
            def step(h, t):
                (y := h @ w).tag = t
                return y.sin(), (y, y)

            first, second = scan(step, torch.ones(4), range(7))[1][3]
            return first.sum() * getattr(first, "tag", 1) * (1 + (first is second))

        return torch.func.grad(loss)(rotation()) if is_transformed else loss(rotation())

    list_matches(scenario, block_size=3)


def test_an_update_of_one_of_two_overlapping_slices_is_refused():
    step = lambda h, _: (new := h.sin(), (new[:3], new[:2]))
    first, second = scan(step, leaf(4000), length=7, stack=False)[1][2]
    first.mul_(2)
    with pytest.raises(CheckpointError, match="overlap in memory"):
        second.sum().backward()


def test_a_y_on_which_the_body_calls_retain_grad(options):
    def scenario(scan):
        def step(h, x):
            h = torch.sin(h @ w + x)
            h.retain_grad()
            return h, h

        w = rotation()
        h, ys = scan(step, leaf(4), torch.randn(8, 4))
        (h.sum() + ys[2].sum()).backward()
        return [y.grad for y in ys]

    list_matches(scenario, **options)
