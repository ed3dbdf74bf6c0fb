"""What a region holds, beside `torch.utils.checkpoint`."""

import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint as torch_checkpoint

from benchmarks.measure import tensor_peak_of
from checkpointing import checkpoint, is_recomputing, scan
from tests.fixtures import no_cycle_collector
from tests.oracle import leaf
from tests.region.cases import agrees

__all__ = ["no_cycle_collector"]
pytestmark = pytest.mark.host


def pytorchs(fn):
    return functools.partial(torch_checkpoint, fn, use_reentrant=False)


def dense(wrap):
    layers = [
        nn.Sequential(nn.BatchNorm1d(32 * n), nn.ReLU(inplace=True), nn.Linear(32 * n, 32))
        for n in range(1, 17)
    ]

    def run():
        maps = [leaf(512, 32)]
        for layer in layers:
            maps.append(wrap(lambda *maps, layer=layer: layer(torch.cat(maps, 1)))(*maps))
        maps[-1].sum().backward()

    return run


def residual(wrap, *, retain_graph=False):
    layers = [nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32), nn.Tanh())] * 16
    table = torch.randn(4096, 256)

    def run():
        h = leaf(512, 32)
        for layer in layers:
            h = h + wrap(lambda h, table, layer=layer: layer(h + table[0, 0]))(h, table)
        h.sum().backward(retain_graph=retain_graph)

    return run


def nested(wrap):
    def run():
        h = leaf(512, 64)
        inner = wrap(lambda h: h.sin().sin().sin())
        for _ in range(8):
            h = wrap(lambda h: functools.reduce(lambda h, _: inner(h), range(8), h))(h)
        h.sum().backward()

    return run


@pytest.mark.parametrize(
    "model", [dense, residual, functools.partial(residual, retain_graph=True), nested]
)
def test_it_takes_about_as_much_as_pytorchs(model):
    ours, peer, plain = (
        tensor_peak_of(model(wrap), "cpu") for wrap in (checkpoint, pytorchs, lambda fn: fn)
    )
    assert ours <= 1.15 * peer < 0.6 * plain


def test_what_a_loop_inside_keeps_is_dropped():
    w, made = leaf(4), weakref.WeakSet()

    def layer(h):
        made.add((xs := h.sin()).untyped_storage())
        return scan(lambda h, x: (h := (h * w + x).sin(), h), torch.zeros(4), xs)[1]

    out = leaf(30, 4)
    for _ in range(5):
        out = checkpoint(layer)(out)
    assert len(made) == 1  # The first call shows that the function has a loop.
    out.sum().backward()
    assert not made and w.grad is not None


@pytest.mark.parametrize("has_backward", [False, True])
def test_nothing_outlives_the_graph(has_backward, tmp_path):
    w, cache, h = leaf(20_000), [], leaf(20_000) * 1

    def fn(h, cache):
        cache.append((h + w).sin().sin())
        return cache[-1] * 2

    h += checkpoint(fn, offload=tmp_path)(h, cache)
    assert list(tmp_path.iterdir())
    if has_backward:
        h.sum().backward()
    references = [weakref.ref(item) for item in (h, cache[0], fn)]
    del h, cache, fn
    assert [reference() for reference in references] == [None] * 3
    assert not list(tmp_path.iterdir())


def test_the_function_runs_once_for_each_backward():
    calls = []
    out = checkpoint(lambda h: calls.append(is_recomputing()) or h.sin().sin().exp().sin())(leaf(4))
    out.sum().backward(retain_graph=True)
    out.sum().backward()
    assert calls == [False, True, True]


def test_a_backward_that_builds_a_graph_says_what_it_keeps():
    x = leaf(1 << 19)
    out = checkpoint(lambda h: h.sin().sin().sin())(x)
    with pytest.warns(UserWarning, match="create_graph=True keeps"):
        torch.autograd.grad(out.sum(), x, create_graph=True)


def test_a_list_that_the_function_appends_to_does_not_keep_the_region():
    def train():
        losses = []
        fn = lambda h: losses.append(h.sin().sin().sum()) or h.exp().sin()
        (checkpoint(fn)(leaf(4)).sum() + losses[0]).backward()
        return weakref.ref(fn)

    assert train()() is None


def test_a_function_that_holds_a_tensor_which_backward_never_reaches_is_freed():
    def train():
        maps, x = [], torch.randn(4, requires_grad=True)

        def attend(h):
            maps.append((h * 2).sin().exp())
            return (h * 3).sin().cos()

        checkpoint(attend)(x).sum().backward()
        return weakref.ref(attend)

    reference = train()
    gc.collect()
    assert reference() is None


def test_the_part_that_one_backward_has_left_serves_later_ones():
    def scenario(wrap):
        x = torch.randn(4, requires_grad=True)
        one, other = wrap(lambda h: ((h * 2).sin().exp(), (h * 3).sin().cos()))(x)
        first = torch.autograd.grad(one.sum(), x)
        return first, [torch.autograd.grad(other.sum(), x, retain_graph=True) for _ in range(2)]

    agrees(scenario)
