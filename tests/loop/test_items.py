"""`scan` goes over what a `for` loop goes over, and replays only what a gradient reaches."""

import functools
import itertools
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import dropout
from torch.utils.data import DataLoader, TensorDataset

from checkpointing import CheckpointError, is_recomputing, scan
from tests.oracle import assert_same, grads, leaf, rotation, seeded

OPTIONS = pytest.mark.parametrize(
    "options",
    [{}, {"block_size": 3}, {"checkpoints": 2}, {"memory_budget": "1GB"}, {"static": True}],
    ids=str,
)


def for_loop(step, carry, xs, *, reverse=False, stack=True):
    ys = []
    for x in reversed(list(xs)) if reverse else xs:
        carry, y = step(carry, x)
        ys.append(y)
    ys = ys[::-1] if reverse else ys
    return carry, torch.stack(ys) if stack else ys


def matches(scenario, **options):
    assert_same(seeded(scenario, functools.partial(scan, **options)), seeded(scenario, for_loop))


@OPTIONS
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("kind", [nn.ModuleList, lambda ms: nn.Sequential(*ms), list, iter])
def test_layers(kind, reverse, options):
    def scenario(scan):
        layers, h = (
            [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(9)],
            leaf(3, 4),
        )
        step = lambda h, layer: (h := h + layer(h).sin(), h.sum())
        out, ys = scan(step, h, kind(layers), reverse=reverse)
        model = nn.ModuleList(layers)
        return ys, grads(out.square().sum() + ys[2], h, *model.parameters()), list(model.buffers())

    matches(scenario, **options)


@OPTIONS
@pytest.mark.parametrize(
    "xs", [range(2, 20, 2), [3, 1, 4, 1, 5], np.arange(7)], ids=["range", "list", "array"]
)
def test_numbers(xs, options):
    def scenario(scan):
        forcing, h = leaf(20, 4), leaf(4)
        _, ys = scan(lambda h, t: (torch.sin(h + forcing[t] * int(t % 3)), h.sum()), h, xs)
        return grads(ys.sum(), forcing, h)

    matches(scenario, **options)


@OPTIONS
@pytest.mark.parametrize("order", [1, 2])
def test_a_generator_that_draws_and_computes_between_the_steps(order, options):
    def scenario(scan):
        w, h = rotation(), leaf(4)
        batches = ({"x": torch.randn(4) @ w, "name": "batch"} for _ in range(11))
        step = lambda h, batch: (h := h @ w + dropout(batch.pop("x"), 0.3).sin(), h)
        loss = scan(step, h, batches)[1].sin().sum()
        if order == 2:
            loss = torch.autograd.grad(loss, w, create_graph=True)[0].square().sum()
        return grads(loss, w, h), torch.rand(2)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *_, **__: None)  # A budget warns of order 2.
        matches(scenario, **options)


@pytest.mark.host
def test_a_shuffling_data_loader():
    def scenario(scan):
        w, loader = rotation(), DataLoader(TensorDataset(torch.randn(22, 4)), 3, shuffle=True)
        out, _ = scan(lambda h, b: (h := h @ w + dropout(b[0]).sum(0), h), torch.ones(4), loader)
        return grads(out.sum(), w)

    matches(scenario)


@OPTIONS
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.filterwarnings("ignore:memory_budget")
def test_ys_of_unequal_shapes(reverse, order, options):
    def scenario(scan):
        rnn, x = nn.GRU(4, 4), leaf(23, 2, 4)

        def step(h, chunk):
            out, h = rnn(chunk, h)
            return h, {"out": out, "size": len(chunk), **({"h": h} if len(chunk) == 5 else {})}

        _, ys = scan(step, None, iter(x.split(5)), reverse=reverse, stack=False)
        loss = torch.cat([y["out"] for y in ys[1:]]).square().sum() + ys[0]["h"].sum()
        if order == 2:
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        return ys, grads(loss, x, rnn.weight_hh_l0)

    matches(scenario, **options)


def test_no_items():
    step = lambda h, x: (h, h)
    assert scan(step, 1, []) == scan(step, 1, iter(())) == (1, None)
    assert scan(step, 1, range(0), stack=False) == scan(step, 1, iter(()), stack=False) == (1, [])


def test_length_limits_an_iterator_and_checks_a_sequence():
    numbers = itertools.count()
    assert scan(lambda total, x: (total + x, None), 0, numbers, length=5)[0] == 10
    assert next(numbers) == 5
    with pytest.raises(ValueError, match="has 3 items"):
        scan(lambda total, x: (total, None), 0, range(3), length=5)


def test_without_grad_the_items_are_not_kept():
    alive = weakref.WeakSet()

    def step(most, x):
        alive.add(x.untyped_storage())
        return max(most, len(alive)), None

    with torch.no_grad():
        assert scan(step, 0, (torch.ones(4) for _ in range(20)))[0] == 1


def test_a_generator_that_refills_one_tensor_is_refused():
    buffer = torch.zeros(4)
    out, _ = scan(lambda h, x: ((h + x).sin(), None), leaf(4), (buffer.add_(1) for _ in range(9)))
    with pytest.raises(CheckpointError, match="Yield or update a clone"):
        out.sum().backward()


def test_a_listed_y_that_a_later_step_updates_is_refused():
    with pytest.raises(CheckpointError, match="y of step 0 was updated in place"):
        scan(lambda h, _: (h.sin_(), h), leaf(4) * 1, length=5, stack=False)


def test_a_listed_y_is_verified():
    scale, h = [1.0], leaf(4)
    _, ys = scan(lambda h, _: (h.sin(), h + scale[0]), h, length=5, stack=False)
    scale[0] = 2.0
    with pytest.raises(CheckpointError, match="gave a different y"):
        ys[-1].sum().backward()


@pytest.mark.parametrize("length", [20, 23])
def test_chunks_that_are_taken_for_a_nest_point_to_iter(length):
    with pytest.raises((ValueError, AttributeError)) as caught:
        scan(lambda h, chunk: (h + chunk.sum(), None), 0, torch.ones(length).split(5))
    assert "iter(xs)" in " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])


@pytest.mark.parametrize("options", [{"block_size": 10}, {"checkpoints": 12}], ids=str)
@pytest.mark.parametrize("loss_from", ["state", "ys"])
def test_a_burn_in_is_not_replayed(loss_from, options):
    replayed = []

    def scenario(scan):
        w, early, h = rotation(), leaf(4), leaf(4)

        def step(h, t):
            replayed.extend([t] * is_recomputing())
            h = torch.sin(h @ w + early).detach() if t < 80 else torch.sin(h @ w + 1)
            return h, h.sum()

        out, ys = scan(step, h, range(100))
        return grads((out if loss_from == "state" else ys).sum(), w, early, h)

    matches(scenario, **options)
    assert 80 in replayed and min(replayed) >= 60


def test_early_ys_are_replayed_though_the_state_is_detached():
    def scenario(scan):
        w, early = rotation(), leaf(4)
        step = lambda h, t: ((h.detach() @ w).sin(), (h * early).sum() if t < 3 else h.sum())
        return grads(scan(step, leaf(4), range(30))[1][20:].sum(), w, early)

    matches(scenario)


@pytest.mark.host
def test_sparse_ys_are_listed_and_not_stacked():
    w = leaf(3)
    step = lambda h, _: (h * w, (h * w).to_sparse())
    with pytest.raises(ValueError, match="Pass stack=False"):
        scan(step, torch.ones(3), length=9)
    ys = scan(step, torch.ones(3), length=9, stack=False)[1]
    assert_same(ys[-1].to_dense(), w**9)
