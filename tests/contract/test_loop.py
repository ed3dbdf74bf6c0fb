"""`gradient_checkpointing` gives what the plain loop gives."""

import collections
import concurrent.futures
import dataclasses
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import checkpointing
from checkpointing import gradient_checkpointing
from tests.oracle import grads, leaf, matches, plain_loop, refuses, rotation


def test_every_length_and_block_size():
    for steps in (0, 1, 5, 16, 33):
        for block_size in (0, 1, 4, 100):
            for last in (True, False):

                def scenario(loop):
                    w, h = rotation(), leaf(4)
                    return grads(loop(h, lambda h: torch.sin(h @ w), steps).sum(), w, h)

                matches(scenario, block_size=block_size, checkpoint_last_iter=last)


def test_constant_initial_state_still_trains_captured_weights():
    def scenario(loop):
        w = rotation()
        return grads(loop(torch.ones(4), lambda h: torch.sin(h @ w), 10).sum(), w)

    matches(scenario)


def test_autograd_grad_reaches_captured_weights_and_leaves_dot_grad_alone():
    def scenario(loop):
        w, other, h = rotation(), leaf(4), leaf(4)
        out = loop(h, lambda h: torch.sin(h @ w + other), 10)
        return torch.autograd.grad(out.sum(), [w, h]), w.grad, other.grad

    matches(scenario)


def test_captured_non_leaf_tensor():
    def scenario(loop):
        encoder, h = leaf(4), leaf(4)
        context = encoder.exp()
        return grads(loop(h, lambda h: torch.sin(h + context), 10).sum(), encoder, h)

    matches(scenario)


def test_captured_tensor_and_its_own_ancestor_count_once():
    def scenario(loop):
        w, h = rotation(), leaf(4)
        context = w.tanh().sum(0)
        return grads(loop(h, lambda h: torch.sin(h @ w + context), 10).sum(), w, h)

    matches(scenario)


def test_captured_tensor_was_built_on_another_thread():
    """Node numbers are per thread, and on a GPU backward passes run on threads of their own."""

    def on_new_thread(fn):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(fn).result()

    def scenario(loop):
        w, h = leaf(4), leaf(4)
        context = on_new_thread(lambda: plain_loop(w, torch.sin, 12))
        out = on_new_thread(lambda: loop(h, lambda h: torch.sin(h + context), 10))
        return grads(out.sum(), w, h)

    matches(scenario)


def test_each_step_captures_a_different_tensor():
    def scenario(loop):
        source, h = leaf(10, 4), leaf(4)
        inputs = source.exp().unbind()
        body = lambda s: (s[0] + 1, torch.sin(s[1] + inputs[s[0]]))
        return grads(loop((torch.tensor(0), h), body, 10)[1].sum(), source, h)

    matches(scenario)


def test_parameter_hook_fires_once_with_the_whole_gradient():
    def scenario(loop):
        w, h, seen = rotation(), leaf(4), []
        w.register_hook(lambda g: seen.append(g.clone()) or g.clamp(-0.01, 0.01))
        return grads(loop(h, lambda h: torch.sin(h @ w), 10).sum(), w), seen

    matches(scenario)


def test_weight_that_the_loss_ignores_keeps_no_gradient():
    def scenario(loop):
        used, ignored = rotation(), rotation()
        body = lambda s: (torch.sin(s[0] @ used), torch.sin(s[1] @ ignored))
        return grads(loop((leaf(4), leaf(4)), body, 10)[0].sum(), used, ignored)

    matches(scenario)


def test_requires_grad_spreads_one_leaf_a_step():
    def scenario(loop):
        body = lambda s: (s[0] * 2, s[0] + s[1], s[1] + s[2], s[3] + 1, s[0] > 0, s[0].detach())
        start = (leaf(2), *torch.ones(3, 2), torch.ones(2) > 0, torch.ones(2))
        return [[t.requires_grad for t in loop(start, body, steps)] for steps in (1, 2, 7)]

    matches(scenario)


def test_nested_state_with_python_values():
    Cell = collections.namedtuple("Cell", "h c")

    def scenario(loop):
        w, h = rotation(), leaf(4)

        def body(s):
            cell = Cell(torch.sin(s["cell"].h @ w + s["step"]), s["cell"].c + s["cell"].h)
            return {"step": s["step"] + 1, "cell": cell, "mask": None, "mode": s["mode"]}

        out = loop(
            {"step": 0, "cell": Cell(h, torch.zeros(4)), "mask": None, "mode": "a"}, body, 10
        )
        assert (type(out["cell"]), out["step"], out["mask"], out["mode"]) == (Cell, 10, None, "a")
        return grads(out["cell"].c.sum(), w, h)

    matches(scenario)


def test_dataclass_state():
    @dataclasses.dataclass(frozen=True)
    class Body:
        position: torch.Tensor
        velocity: torch.Tensor

    def scenario(loop):
        spring, start = leaf(4), Body(leaf(4), leaf(4))
        body = lambda b: Body(b.position + 0.1 * b.velocity, b.velocity - 0.1 * spring * b.position)
        return grads(loop(start, body, 10).position.sum(), spring, start.position, start.velocity)

    matches(scenario)


def test_state_that_grows_in_shape_and_structure():
    def scenario(loop):
        w, h = rotation(), leaf(1, 4)

        def body(s):
            new = torch.sin(s[0].sum(0, keepdim=True) @ w)
            return torch.cat([s[0], new]), [*s[1], new.sum()]

        cache, history = loop((h, []), body, 8)
        return grads(cache.sum() + sum(history), w, h)

    matches(scenario)


def test_dropout_and_the_random_stream_afterwards():
    def scenario(loop):
        w, h = rotation(16), leaf(16)
        out = loop(h, lambda h: h + torch.dropout(torch.sin(h @ w), 0.5, True), 10)
        between = torch.rand(2)
        return grads(out.sum(), w, h), between, torch.rand(2)

    matches(scenario)


def test_python_and_numpy_randomness():
    def scenario(loop):
        w, h = rotation(), leaf(4)
        out = loop(h, lambda h: torch.sin(h @ w + random.random() + np.random.rand()), 10)
        return grads(out.sum(), w, h), random.random(), np.random.rand()

    matches(scenario)


@pytest.mark.parametrize("declared", [True, False])
def test_own_generator(declared):
    def scenario(loop):
        w, h, generator = rotation(), leaf(4), torch.Generator().manual_seed(1)
        body = lambda h: torch.sin(h @ w + torch.randn(4, generator=generator))
        out = loop(h, body, 10, **({"preserve": [generator]} if declared else {}))
        return grads(out.sum(), w, h), torch.rand(2, generator=generator)

    matches(scenario)


def test_batch_norm_statistics_advance_once_a_step():
    def scenario(loop):
        cell, h = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4)), leaf(8, 4)
        out = loop(h, lambda h: torch.sin(cell(h)), 10)
        return grads(out.square().sum(), h, *cell.parameters()), list(cell.buffers())

    matches(scenario)


def test_autocast_is_replayed_and_weights_train_after_the_loop_too():
    def scenario(loop):
        cell, dtypes = nn.Linear(8, 8).float(), set()

        def body(h):
            update = cell(h)
            dtypes.add(update.dtype)
            return h + 0.1 * update

        with torch.autocast("cpu", torch.bfloat16):
            loss = cell(loop(torch.ones(8).float().requires_grad_(), body, 7)).float().sum()
        loss.backward()
        return cell.bias.grad, dtypes == {torch.bfloat16}

    matches(scenario, tolerance=3e-2)


def test_body_takes_its_own_gradient():
    def scenario(loop):
        data, rate, start = leaf(6, 4), torch.tensor(0.1, requires_grad=True), leaf(4)

        def body(w):
            (g,) = torch.autograd.grad(torch.sin(data @ w).square().mean(), w, create_graph=True)
            return w - rate * g

        return grads(loop(start, body, 10).square().sum(), data, rate, start)

    matches(scenario)


def test_body_uses_torch_func():
    def scenario(loop):
        data, start = leaf(6, 4), leaf(4)
        slope = torch.func.grad(lambda w: torch.sin(data @ w).square().mean())
        return grads(loop(start, lambda w: w - 0.1 * slope(w), 10).square().sum(), data, start)

    matches(scenario)


def test_retain_graph_allows_a_second_backward_and_no_third():
    def scenario(loop):
        w, h = rotation(), leaf(4)
        out = loop(h, lambda h: torch.sin(h @ w), 10)
        out[0].backward(retain_graph=True)
        result = grads(out[1], w, h)
        with pytest.raises(RuntimeError):
            out[2].backward()
        return result

    matches(scenario)


def test_second_derivatives():
    def run(h, w):
        return gradient_checkpointing(h, lambda h: torch.sin(h @ w), 7, block_size=3)

    assert torch.autograd.gradgradcheck(run, (leaf(3), rotation(3)))


def test_body_updates_its_state_in_place():
    def scenario(loop):
        w, h = rotation(), leaf(4)

        def body(s):
            h, clock = s
            clock += 1
            return h.add_(torch.sin(h.clone() @ w + clock)), clock

        out, clock = loop((h.clone(), torch.zeros(())), body, 10)
        return grads(out.square().sum(), w, h), clock

    matches(scenario)


@pytest.mark.host
def test_sparse_gradient_stays_sparse():
    def scenario(loop):
        table = nn.Embedding(50, 4, sparse=True)
        body = lambda s: (s[0] + 1, torch.sin(s[1] + table(s[0])))
        loop((torch.tensor(0), leaf(4)), body, 10)[1].sum().backward()
        return table.weight.grad.is_sparse, table.weight.grad.to_dense()

    matches(scenario)


def test_loop_inside_a_loop():
    def scenario(loop):
        w, h = rotation(), leaf(4)
        outer = lambda h: h + loop(h, lambda g: torch.sin(g @ w + h), 5)
        return grads(loop(h, outer, 7).sum(), w, h)

    matches(scenario)


def test_tensor_that_escapes_the_body_is_never_silently_cut():
    def scenario(loop):
        w, h, outputs = rotation(), leaf(4), []

        def body(h):
            outputs.append(torch.sin(h @ w))
            return outputs[-1]

        out = loop(h, body, 10)
        return grads(out.sum() + torch.stack(outputs).square().sum(), w, h)

    refuses(scenario, "left the loop's body")


def test_variable_rebound_before_backward_is_never_silently_used():
    def scenario(loop):
        weights, h = [rotation(), rotation()], leaf(4)
        out = h
        for w in weights:
            out = loop(out, lambda h: torch.sin(h @ w), 7)
        return grads(out.sum(), *weights, h)

    matches(scenario)


def test_weight_changed_before_backward_raises():
    w = rotation()
    out = gradient_checkpointing(leaf(4), lambda h: torch.sin(h @ w), 10, block_size=3)
    with torch.no_grad():
        w.mul_(2)
    with pytest.raises(RuntimeError):
        out.sum().backward()


def test_failed_replay_leaves_no_half_gradient_and_restores_the_random_stream():
    w, calls = rotation(), []

    def body(h):
        calls.append(None)
        if len(calls) == 20:
            raise MemoryError
        return torch.sin(h @ w + torch.rand(4))

    out = gradient_checkpointing(leaf(4), body, 15, block_size=3)
    stream = torch.get_rng_state()
    with pytest.raises(MemoryError):
        out.sum().backward()
    assert w.grad is None
    assert torch.equal(stream, torch.get_rng_state())


@pytest.mark.parametrize("makes_leaves", [False, True])
def test_only_the_checkpoints_and_one_block_are_ever_alive(makes_leaves):
    w, made, peak = rotation(), [], 0

    def body(h):
        nonlocal peak
        push = torch.ones(4, requires_grad=makes_leaves)
        h = torch.tanh(h @ w + push)
        made.extend(weakref.ref(t.untyped_storage()) for t in (h, push if makes_leaves else h))
        peak = max(peak, sum(ref() is not None for ref in made) // 2)
        return h

    gradient_checkpointing(leaf(4), body, 400, block_size=20).sum().backward()
    assert 0 < peak <= 20 + 20 + 5


@pytest.mark.parametrize("backward", [True, False])
def test_everything_is_freed_without_the_cycle_collector(backward):
    w, made = rotation(), []

    def body(h):
        h = torch.sin(h @ w)
        made.append(weakref.ref(h.untyped_storage()))
        return h

    gc.disable()
    try:
        out = gradient_checkpointing(leaf(4), body, 10, block_size=3)
        if backward:
            out.sum().backward()
        del out
        assert made and not [ref for ref in made if ref() is not None]
    finally:
        gc.enable()


def test_body_can_tell_a_replay():
    w, first_pass, replays = rotation(), [], []

    def body(s):
        (replays if checkpointing.is_recomputing() else first_pass).append(s[0])
        return s[0] + 1, torch.sin(s[1] @ w)

    gradient_checkpointing((0, leaf(4)), body, 12, block_size=3)[1].sum().backward()
    assert first_pass == list(range(12))
    assert 9 <= len(replays) <= 12


@pytest.mark.parametrize(
    ("steps", "block_size", "named"),
    [(-1, 4, "total_iterations"), (2.5, 4, "total_iterations"), (8, -1, "block_size")],
)
def test_bad_argument_is_named(steps, block_size, named):
    with pytest.raises((TypeError, ValueError), match=named):
        gradient_checkpointing(leaf(4), torch.sin, steps, block_size=block_size)
