"""A function under `checkpoint` is given the caller's own objects, and returns its own."""

import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from checkpointing import CheckpointError, checkpoint, gradient_checkpointing, rematerialize
from tests.oracle import grads, leaf, rotation
from tests.region.cases import agrees

READS = {
    "attribute": lambda a, p: getattr(a, "scale", 1.0),
    "class": lambda a, p: 3.0 if isinstance(a, nn.Parameter) else 1.0,
    "grad": lambda a, p: 1.0 if a.grad is None else 3.0,
    "is": lambda a, p: 3.0 if a is p else 1.0,
    "is_leaf": lambda a, p: 3.0 if a.is_leaf else 1.0,
}


@pytest.mark.parametrize("reads", READS)
def test_both_passes_see_the_parameter_itself(reads):
    def scenario(wrap):
        p = nn.Parameter(torch.randn(4))
        p.scale, p.grad = 3.0, torch.ones(4)
        return grads(wrap(lambda a: (a * READS[reads](a, p)).sin())(p).sum(), p)

    agrees(scenario)


def test_an_argument_that_has_died_keeps_its_attributes_in_the_replay():
    def scenario(wrap):
        x = leaf(4)
        h = x * 2
        h.scale = 3.0
        h = wrap(lambda a: (a * a.scale * (1 + a.is_leaf)).sin())(h)
        return grads(h.sum(), x)

    agrees(scenario)


@pytest.mark.parametrize("updated", [0, 1, 2])
def test_views_stay_tied(updated):
    def scenario(wrap):
        x, w = leaf(4, 4), rotation()
        a = x * 1
        results = wrap(lambda a: (a.view(-1), z := (a + 1).sin() @ w, z[:2]))(a)
        F.relu(results[updated], inplace=True)
        return grads(sum((t * torch.randn_like(t)).sum() for t in (a, *results)), x, w)

    agrees(scenario)


def test_hooks_run_once_and_in_order_and_inner_tensors_get_their_grad():
    def scenario(wrap):
        x, w, kept = leaf(4), rotation(), []

        def fn(a):
            a.register_hook(lambda g: g.tanh())
            w.register_hook(lambda g: 2 * g)
            a.grad_fn.register_prehook(lambda gs: (gs[0] + 1,))
            hidden, own = (a @ w).sin(), torch.ones(4, requires_grad=True)
            hidden.retain_grad()
            out = (hidden * own).sin()
            out.register_hook(lambda g: g.clamp(-0.1, 0.1))
            kept.extend([hidden, own])
            return out

        a = x * 1
        out = wrap(fn)(a)
        out.register_hook(lambda g: 5 * g)
        return grads(out.sum() + a.square().sum(), x, w, *kept)

    agrees(scenario)


@pytest.mark.parametrize("size", [4, 20_000])
@pytest.mark.parametrize("start", ["constant", "computed"])
@pytest.mark.parametrize("where", ["inside", "after", "both"])
def test_an_argument_that_is_updated_in_place(size, start, where):
    def scenario(wrap):
        x, w = leaf(size), leaf(size)
        h = first = x * 1 if start == "computed" else x.detach().clone()
        fn = lambda a: ((a + 1 if where == "after" else a.mul_(1.5).add_(w) + 1) * w).sin()
        for _ in range(3):
            h = h + wrap(fn)(h) if where == "inside" else h.add_(wrap(fn)(h))
        h.sin().sum().backward(retain_graph=True)
        return first.detach(), grads(first.square().sum(), x, w)

    agrees(scenario)


def test_a_captured_tensor_keeps_the_history_of_one_update():
    def scenario(wrap):
        x, w, total = leaf(4), rotation(), torch.zeros(2, 4)

        def fn(h):
            total[1].add_((h @ w).sin())
            return (h + total[1]).sin()

        wrap(fn)(wrap(fn)(x)).sum().backward(retain_graph=True)
        return grads(total.square().sum(), x, w)

    agrees(scenario)


@pytest.mark.host
def test_a_batch_whose_numpy_buffer_is_refilled():
    def scenario(wrap):
        w, buffer, loss = leaf(4), np.zeros(4), 0
        batch = torch.from_numpy(buffer)
        for step in range(3):
            buffer[:] = step
            loss = loss + wrap(lambda x: (x + w).sin())(batch).sum()
        return grads(loss, w)

    agrees(scenario)


def test_a_cache_that_is_passed_is_filled():
    def scenario(wrap):
        w, h, cache = rotation(), leaf(4), types.SimpleNamespace(keys=[])

        def attend(h, *, cache):
            cache.keys.append((h @ w).sin())
            return torch.stack(cache.keys).cos().mean(0)

        for _ in range(4):
            h = wrap(attend)(h, cache=cache)
        return grads(h.sum() + cache.keys[1].sum(), w), len(cache.keys)

    agrees(scenario)


def test_a_function_upstream_of_an_ignored_argument_does_not_run():
    class Failing(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

        @staticmethod
        def backward(ctx, grad):
            raise AssertionError

    x, y = leaf(4), leaf(4)
    checkpoint(lambda a, b: (a.exp().sin(), b.exp().sin()))(x, Failing.apply(y))[0].sum().backward()
    assert y.grad is None and x.grad is not None


def test_an_inner_gradient_from_one_argument_to_another():
    def scenario(wrap):
        x = leaf(4)
        slope = lambda x, y: torch.autograd.grad((x * y).sin().sum(), x, create_graph=True)[0]
        y = x.sin()
        return grads(wrap(slope)(x, y).sum(), x)

    agrees(scenario)


@pytest.mark.host
@pytest.mark.parametrize("kind", ["jagged", "sparse", "subclass"])
def test_tensors_that_are_not_plain(kind):
    class Tagged(torch.Tensor):
        pass

    def scenario(wrap):
        x, w = leaf(5, 4), rotation()
        if kind == "jagged":
            h = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 2, 5]))
            out = wrap(lambda h: F.linear(h.sin(), w).sin())(h).values()
        elif kind == "sparse":
            out = wrap(lambda h: torch.sparse.mm(h * 2, w).sin())(x.relu().to_sparse())
        else:
            out = wrap(lambda h: (h.sin() @ w).sin() * (1 + isinstance(h, Tagged)))(
                (x * 1).as_subclass(Tagged)
            )
        return grads(out.as_subclass(torch.Tensor).sum(), x, w)

    agrees(scenario)


@pytest.mark.parametrize("updated", ["result", "argument", "inside"])
def test_an_update_that_autograd_refuses_is_refused(updated):
    def fn(a):
        out = a.sin().exp()
        return out.add_(1) if updated == "inside" else out

    a = leaf(4) * 1
    out = checkpoint(fn)(a)
    if updated != "inside":
        (out if updated == "result" else a).add_(1)
    with pytest.raises(CheckpointError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_write_to_a_saved_result_through_data_reaches_backward():
    def scenario(wrap):
        x = leaf(4)
        out = wrap(lambda a: a.sin().sin().tanh())(x)
        out.data.clamp_(-0.1, 0.1)
        return grads(out.sum(), x)

    agrees(scenario)


@pytest.mark.parametrize("within", ["loop", "rematerialize"])
def test_a_cache_and_an_argument_are_updated_inside_other_things_too(within):
    def scenario(wrap):
        w, x = rotation(), leaf(4)

        def attend(h, cache):
            cache.append((h.mul_(0.9) @ w).sin())
            return torch.stack(cache).cos().mean(0)

        def body(h):
            cache, h = [], h * 1
            return wrap(attend)(wrap(attend)(h, cache), cache) + cache[0] + h

        if within == "loop":
            return grads(gradient_checkpointing(x, body, 3).sum(), x, w)
        with rematerialize():
            return grads(body(body(x)).sum(), x, w)

    agrees(scenario)
