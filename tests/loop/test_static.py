"""`static=True` skips the forward pass's graphs, and backward checks the caller's promise."""

import functools

import pytest
import torch
from torch import nn

import checkpointing
from checkpointing import CheckpointError, gradient_checkpointing, scan, surrogate_loss
from tests.oracle import (
    assert_same,
    grads,
    leaf,
    matches,
    plain_while,
    rotation,
    scan_matches,
    seeded,
)


def grad_modes(step, init, steps=20):
    """Whether grad was enabled in each step of the forward pass."""
    modes = []
    body = lambda state: modes.append(torch.is_grad_enabled()) or step(state)
    gradient_checkpointing(init, body, steps, static=True)
    return modes


def test_only_the_first_steps_build_a_graph():
    w = rotation()
    assert grad_modes(lambda h: h @ w, torch.ones(4)) == [True] * 3 + [False] * 17


def test_graphs_are_built_until_requires_grad_has_spread():
    w = rotation()
    shift = lambda history: [history[0] @ w, *history[:-1]]
    assert grad_modes(shift, [torch.ones(4) for _ in range(6)]) == [True] * 7 + [False] * 13


def test_modules_dropout_buffers_and_xs(schedule):
    options = {name: value for name, value in schedule.items() if name != "checkpoint_last_iter"}

    def scenario(scan):
        net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))
        h, xs = leaf(5, 4), leaf(25, 5, 4)
        out, ys = scan(lambda h, x: (h := h + 0.1 * net(h + x), h.sin()), h, xs)
        found = grads(out.sum() + ys.square().sum(), h, xs, *net.parameters())
        return found, ys, list(net.buffers()), torch.rand(2)

    scan_matches(scenario, static=True, **options)


def test_state_that_is_updated_in_place_swapped_or_left_alone(schedule):
    def scenario(loop):
        w, a, b, constant = leaf(4), leaf(4), leaf(4), leaf(4)
        count = torch.tensor(0)

        def body(s):
            return s[1], s[0].add_(w.sin()), s[2], s[3].add_(1), w

        out = loop((a * 1, b * 1, constant, count, w), body, 14)
        found = grads((out[0] * out[1] * out[2] * out[4]).sum(), w, a, b, constant)
        return found, count, out[2] is constant

    matches(scenario, static=True, **schedule)


def test_while_loop():
    def scenario(while_loop):
        w, h = rotation(), leaf(4)
        body = lambda s: (s[0] + 1, torch.dropout(s[1] @ w, 0.05, True))
        return grads(while_loop(lambda s: s[0] < 17, body, (0, h))[1].sum(), w, h)

    ours = functools.partial(checkpointing.while_loop, static=True)
    assert_same(seeded(scenario, ours), seeded(scenario, plain_while))


def test_second_derivative():
    def scenario(loop):
        w, h = rotation(), leaf(4)
        out = loop(h, lambda h: h @ w + 0.1 * h.sin(), 14)
        (slope,) = torch.autograd.grad(out.square().sum(), h, create_graph=True)
        return grads(slope.square().sum(), w, h)

    matches(scenario, static=True, block_size=4)


NEED_GRAD_MODE = {
    "gradient": lambda h: h - 0.1 * torch.autograd.grad(h.sin().sum(), h, create_graph=True)[0],
    "surrogate loss": lambda h: surrogate_loss(lambda h: torch.dropout(h, 0.5, True).sum(), h),
}


@pytest.mark.parametrize("name", NEED_GRAD_MODE)
def test_a_body_that_needs_grad_mode_keeps_it(name):
    def scenario(loop):
        w, h = rotation(), leaf(4)
        return grads(loop(h, lambda h: NEED_GRAD_MODE[name](h @ w), 14).sum(), w, h), torch.rand(2)

    matches(scenario, static=True, block_size=4)
    assert all(grad_modes(NEED_GRAD_MODE[name], leaf(4)))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("is_leaf", [False, True])
@pytest.mark.parametrize("when", [range(9, 11), range(19, 20)], ids=["middle", "last"])
def test_a_weight_that_only_later_steps_use_is_refused(when, is_leaf, create_graph):
    w, late = rotation(), leaf(4) if is_leaf else leaf(4).exp()
    body = lambda s: (s[0] + 1, s[1] @ w + (late if s[0] in when else 0))
    _, out = gradient_checkpointing((0, leaf(4)), body, 20, 4, static=True, verify=False)
    with pytest.raises(CheckpointError, match="static=True promises"):
        torch.autograd.grad(out.sum(), w, create_graph=create_graph)


@pytest.mark.parametrize("where", ["state", "y"])
def test_a_result_that_requires_grad_only_later_is_refused(where):
    w = rotation()

    def step(state, _):
        t, h, _ = state
        late = h.sum() if 8 < t < 16 else torch.zeros(())
        return (t + 1, h @ w, late if where == "state" else None), late if where == "y" else None

    (_, out, _), _ = scan(step, (0, leaf(4), None), length=20, static=True, verify=False)
    with pytest.raises(CheckpointError, match="static=True promises"):
        out.sum().backward()


def test_a_state_that_grows_later_is_refused():
    w = rotation()
    body = lambda s: (s[0] + 1, [s[1][0] @ w] * (1 + (s[0] > 8)))
    with pytest.raises(CheckpointError, match="another number of tensors"):
        gradient_checkpointing((0, [leaf(4)]), body, 20, static=True)


def test_a_loop_whose_first_steps_need_no_gradient_finds_a_later_weight():
    def scenario(loop):
        w = rotation()
        body = lambda s: (s[0] + 1, s[1] @ (w if s[0] > 8 else w.detach()))
        return grads(loop((0, torch.ones(4)), body, 20)[1].sum(), w)

    matches(scenario, static=True, block_size=4)


def test_the_option_must_be_a_bool():
    with pytest.raises(TypeError, match="static must be True or False"):
        gradient_checkpointing(leaf(4), torch.sin, 3, static="yes")


@pytest.mark.parametrize("carried", [False, True])
def test_a_result_that_requires_grad_only_after_a_burn_in_is_refused(carried):
    w = rotation()

    def step(state, _):
        t, h, total = state
        loss = h.sum() if t >= 5 else torch.zeros(())
        return (t + 1, h @ w, total + loss if carried else total), None if carried else loss

    with pytest.raises(CheckpointError, match="static=True promises"):
        scan(step, (0, torch.ones(4), torch.zeros(())), length=20, static=True)


def test_hidden_state_in_the_first_steps_is_not_taken_for_static():
    def scenario(scan):
        cell = nn.GRUCell(4, 4)
        cell.h = torch.zeros(4)

        def step(carry, x):
            cell.h = cell(x, cell.h)
            return carry, cell.h

        return grads(scan(step, None, torch.randn(20, 4))[1].sum(), cell.weight_hh)

    with pytest.raises(CheckpointError, match=r"left outside the state, in cell\.h"):
        scan_matches(scenario, static=True)


def test_a_body_that_registers_hooks_keeps_its_graphs():
    def scenario(scan):
        w = rotation()

        def step(h, x):
            h = torch.sin(h @ w + x)
            h.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
            return h, h.sum()

        return grads(scan(step, torch.ones(4), torch.randn(20, 4))[1].sum(), w)

    scan_matches(scenario, static=True)
