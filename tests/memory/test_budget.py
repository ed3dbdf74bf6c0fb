"""`memory_budget`, held against what the allocator really handed out."""

import contextlib
import cProfile
import itertools
import random
import re
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.measure import peak_bytes_in
from checkpointing import CheckpointError, gradient_checkpointing, scan, while_loop
from tests.storage.stand_in import StandIn

ROWS, WIDTH = 256, 32
UNIT = ROWS * WIDTH * 8  # the bytes of `start()`


def start(rows=ROWS):
    return torch.randn(rows, WIDTH, dtype=torch.float64, requires_grad=True)


def rotation():
    return torch.linalg.qr(torch.randn(WIDTH, WIDTH, dtype=torch.float64))[0].requires_grad_()


def plain(step, state, length):
    ys = []
    for _ in range(length):
        state, y = step(state, None)
        ys.append(y)
    return state, None if ys[0] is None else torch.stack(ys)


def budgeted(budget, **options):
    return lambda step, state, length: scan(
        step, state, length=length, memory_budget=budget, **options
    )


def open_ended(budget):
    def loop(step, state, length):
        turns = itertools.count()
        body = lambda state: step(state, None)[0]
        return while_loop(lambda _: next(turns) < length, body, state, memory_budget=budget), None

    return loop


class Case:
    """A loop whose state is a sequence that begins with `h`."""

    def __init__(self, step, rest=lambda: (), length=40):
        self.w, self.state = rotation(), (start(), *rest())
        self.step, self.length, self.calls = step, length, 0

    def gradients(self, loop):
        def step(state, _):
            self.calls += 1
            return self.step(self.w, *state)

        self.calls = 0
        torch.manual_seed(0)
        state, ys = loop(step, self.state, self.length)
        loss = state[0][0].sum() + (0 if ys is None else ys[:, 0].sum())
        return torch.autograd.grad(loss, [self.w, self.state[0]])

    def check(self, loop):
        """Compares with the plain loop. Returns the most bytes that were allocated at once."""
        expected = self.gradients(plain)
        with torch.autograd.profiler.profile(profile_memory=True) as record:
            actual = self.gradients(loop)
        torch.testing.assert_close(actual, expected)
        return peak_bytes_in(record)

    def least(self, **options):
        with pytest.raises(CheckpointError, match=r"memory_budget=1 .* too small") as refusal:
            self.gradients(budgeted(1, **options))
        assert self.calls <= 3
        return int(re.search(r"smallest that would do is (\d+) bytes", str(refusal.value))[1])


def simple(w, h, *rest):
    return (torch.sin(h @ w), *rest), None


def inner_gradient(w, h):
    (slope,) = torch.autograd.grad(torch.sin(h @ w).sum(), h, create_graph=True)
    return (h - 0.1 * slope,), None


class Hoard(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.hoard = [h]
        return h.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.hoard.pop().cos()


def large_weight():
    """The gradient of `table.T` is a view, to which autograd does not add in place."""
    case = Case(lambda table, h: ((torch.sin((h @ table.T)[:, :WIDTH]),), None))
    case.w = (torch.randn(4000, WIDTH, dtype=torch.float64) / WIDTH**0.5).requires_grad_()
    case.state = (start(2),)
    return case


CASES = {
    "large transposed weight": large_weight,
    "simple": lambda: Case(simple),
    "dropout": lambda: Case(lambda w, h: ((torch.sin(nn.functional.dropout(h, 0.1) @ w),), None)),
    "inner gradient": lambda: Case(inner_gradient),
    "wide temporary": lambda: Case(
        lambda w, h: ((torch.sin(h @ w) + h.detach().repeat(8, 1, 1).mean(0),), None)
    ),
    "y is a view of what is not saved": lambda: Case(
        lambda w, h: ((torch.sin(h @ w),), (h + 1)[0])
    ),
    "state held out of sight": lambda: Case(lambda w, h: ((Hoard.apply(h) @ w,), None)),
    "late to require grad": lambda: Case(
        lambda w, h, a, b: ((torch.sin(h @ w + b), h + 1, a + 1), None),
        lambda: (start().detach(), start().detach()),
    ),
    "state with gaps": lambda: Case(lambda w, h: ((torch.sin(h @ w).repeat(1, 3)[:, ::3],), None)),
    "constant in the state": lambda: Case(
        lambda w, h, c: ((torch.sin(h @ w + c[:ROWS]), c), None),
        lambda: [start(4 * ROWS).detach()],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_budget_is_kept_and_mostly_used(name):
    case = CASES[name]()
    budget = case.least() + 24 * UNIT
    assert 0.7 * budget < case.check(budgeted(budget)) <= budget


@pytest.mark.parametrize("name", CASES)
def test_smallest_budget_named_is_the_smallest_that_works(name):
    case = CASES[name]()
    case.length = 18
    least = case.least()
    assert case.check(budgeted(least)) <= least
    with pytest.raises(CheckpointError, match=f"{least} bytes"):
        case.gradients(budgeted(least - 1))


@pytest.mark.filterwarnings("error:step .* memory_budget")
@pytest.mark.parametrize("spare", [0, 3, 20])
def test_static_steps_are_not_taken_to_have_grown(spare):
    w, h = rotation(), start()
    body = lambda h: torch.tanh(h @ w)
    with pytest.raises(CheckpointError) as refusal:
        gradient_checkpointing(h, body, 300, memory_budget=1)
    least = int(re.search(r"is (\d+) bytes", str(refusal.value))[1])
    gradient_checkpointing(h, body, 300, memory_budget=least + spare * UNIT)


@pytest.mark.parametrize("units", [10, 16, 48])
def test_while_loop_keeps_its_budget(units):
    assert Case(simple, length=100).check(open_ended(units * UNIT)) <= units * UNIT


@pytest.mark.parametrize("loop", [budgeted, open_ended])
@pytest.mark.parametrize("length", [1, 2, 3, 40])
def test_ample_budget_recomputes_nothing(loop, length):
    case = Case(simple, length=length)
    case.check(loop("1 GB"))
    assert case.calls == length


@pytest.mark.parametrize("length", [1, 2])
def test_loop_that_ends_while_being_measured_is_still_refused(length):
    with pytest.raises(CheckpointError, match="too small"):
        Case(simple, length=length).gradients(budgeted(UNIT))


def lengthening_cache(w, h, cache):
    cache = torch.cat([cache, h[:16]])
    return (torch.sin(h @ w + cache.sin().mean(0)), cache), None


def history(w, h, *past):
    return (torch.sin(h @ w), *past, h[:16].clone()), None


GROWING = {
    "cache": lambda: Case(lengthening_cache, lambda: [start(1).detach()], length=60),
    "history": lambda: Case(history, length=60),
}


@pytest.mark.parametrize("name", GROWING)
@pytest.mark.parametrize("loop", [budgeted, open_ended])
def test_growing_steps_are_planned_for(name, loop):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "step .* memory_budget")
        assert GROWING[name]().check(loop(64 * UNIT)) <= 64 * UNIT


@pytest.mark.filterwarnings("ignore:step .* memory_budget")
@pytest.mark.parametrize("name", GROWING)
def test_steps_that_outgrow_the_budget_are_refused(name):
    case = GROWING[name]()
    budget = case.least() + 2 * UNIT
    with pytest.raises(CheckpointError, match="as the steps have grown"):
        case.gradients(budgeted(budget))


def test_sudden_growth_past_the_budget_is_reported():
    def step(w, h, clock):
        for _ in range(8 if clock == 12 else 1):
            h = torch.sin(h @ w)
        return (h, clock + 1), None

    with pytest.warns(UserWarning, match="step 12 .* over its memory_budget"):
        Case(step, lambda: [0], length=14).check(budgeted(40 * UNIT))


def test_shared_storage_counts_once():
    def step(copy):
        def run(w, h):
            z = h @ w
            return (torch.sin(z) + sum(copy(z[row:]).sin().mean() for row in range(8)),), None

        return run

    shared, separate = (Case(step(copy)).least() for copy in (lambda z: z, torch.clone))
    assert shared < separate - 4 * UNIT


@pytest.mark.parametrize("reachable", [True, False])
def test_captured_constants_are_left_out(reachable):
    table = start(64 * ROWS).detach()
    fetch = (lambda: table) if reachable else itertools.repeat(table).__next__
    case = Case(lambda w, h: ((torch.sin(h @ w) * fetch()[:ROWS],), None))
    assert case.least() < 12 * UNIT


def test_captured_weights_cost_only_their_gradients():
    big = torch.randn(WIDTH, 64 * ROWS, dtype=torch.float64, requires_grad=True)
    calls, body = [], lambda h: calls.append(None) or h + (h @ big).mean()
    gradient_checkpointing(start(1), body, 30, memory_budget=4 * big.nbytes).sum().backward()
    assert len(calls) == 30


@pytest.mark.parametrize("cached", [True, False])
def test_autocast_weights_count_once_a_recording(cached):
    big, calls = torch.randn(256, 256).float().requires_grad_(), []

    def body(h):
        calls.append(None)
        return torch.sin(nn.functional.linear(h, big if cached else big.bfloat16()))

    with torch.autocast("cpu"):
        h = gradient_checkpointing(big[:1].detach(), body, 30, memory_budget=5 * big.nbytes)
    h.sum().backward()
    assert (len(calls) == 30) == cached


@pytest.mark.parametrize("offload", ["disk", "cpu"])
def test_offloaded_states_are_not_counted(offload):
    case = Case(simple)
    with StandIn() if offload == "cpu" else contextlib.nullcontext():
        budget = case.least(offload=offload) + UNIT
        actual = case.gradients(budgeted(budget, offload=offload))
        assert case.calls <= 2 * case.length + 3  # the first steps ran before the plan
    torch.testing.assert_close(actual, case.gradients(plain))
    case.gradients(budgeted(budget, offload=None))
    assert case.calls > 3 * case.length


def test_refusal_leaves_streams_and_buffers_untouched():
    norm = nn.BatchNorm1d(WIDTH, dtype=torch.float64)
    h, body = start(), lambda h: norm(h + torch.rand(()) + random.random())
    buffers = [buffer.clone() for buffer in norm.buffers()]
    streams = torch.get_rng_state(), random.getstate()
    with pytest.raises(CheckpointError, match="too small"):
        gradient_checkpointing(h, body, 10, memory_budget=UNIT)
    assert all(map(torch.equal, norm.buffers(), buffers))
    assert torch.equal(torch.get_rng_state(), streams[0]) and random.getstate() == streams[1]


@pytest.mark.parametrize("writes", [False, True])
def test_a_large_constant_buffer_is_not_copied(writes):
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.randn(100 * ROWS, WIDTH, dtype=torch.float64))

        def forward(self, h):
            h = h + self.table[:ROWS]
            return h.sin_() if writes else h.sin()

    lookup = Lookup()
    case = Case(lambda w, h: ((lookup(h @ w),), None))
    assert case.check(budgeted(16 * UNIT)) <= 16 * UNIT


def test_an_update_of_a_buffer_that_the_budget_has_no_room_for_is_refused():
    module = nn.Module()
    module.register_buffer("table", torch.ones(100 * ROWS, WIDTH, dtype=torch.float64))
    module.forward = lambda h: (h * module.table.data.mul_(0.9)[0, 0].item()).sin()
    with pytest.raises(CheckpointError):
        gradient_checkpointing(start(), module, 40, memory_budget=16 * UNIT).sum().backward()


def test_a_numpy_array_in_the_state_is_counted():
    def peak(budget):
        w, array = rotation(), np.zeros(8 * ROWS * WIDTH)
        step = lambda state, _: (((state[0] @ w).sin(), state[1] + 1), None)
        tracemalloc.start()
        try:
            scan(step, (start(), array), length=400, memory_budget=budget)[0][0].sum().backward()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(120 * UNIT) <= 120 * UNIT


def test_work_for_views_in_the_state_grows_with_their_number():
    def calls(views):
        w, rows = torch.randn(8, requires_grad=True), list(torch.randn(views, 8))
        step = lambda rows, _: (list((torch.stack(rows) * w).sin().unbind()), None)
        with cProfile.Profile() as profile:
            torch.stack(scan(step, rows, length=6, memory_budget="50MB")[0]).sum().backward()
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)
    assert calls(200) <= 11 * calls(20)
