"""A replay finds the world as the forward pass did, or verification says that it did not."""

import contextlib
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

import checkpointing
from checkpointing import CheckpointError, gradient_checkpointing, is_recomputing, scan
from checkpointing import surrogate_loss as surrogate
from tests.oracle import assert_same, grads, leaf, matches, plain_loop, rotation


class Clock:
    def __init__(self):
        self.time = 0

    def tick(self):
        self.time += 1
        return self.time

    def state_dict(self):
        return {"time": self.time}

    def load_state_dict(self, state):
        self.time = state["time"]


class Ledger(nn.Module):
    def __init__(self):
        super().__init__()
        self.entries = []

    def forward(self):
        self.entries.append(None)
        return len(self.entries)

    def get_extra_state(self):
        return self.entries

    def set_extra_state(self, entries):
        self.entries = entries


# How to make each kind of thing, and how to draw a number from it.
PRESERVED = {
    "torch": (lambda: torch.Generator().manual_seed(1), lambda g: torch.rand((), generator=g)),
    "python": (lambda: random.Random(1), lambda g: g.gauss(0, 1)),
    "numpy": (lambda: np.random.default_rng(1), lambda g: g.normal()),
    "legacy numpy": (lambda: np.random.RandomState(1), lambda g: g.randn()),
    "state dict": (Clock, Clock.tick),
    "large tensor": (lambda: torch.zeros(20_000), lambda t: t.add_(1)[0].item()),
    "module": (Ledger, Ledger.__call__),
}


@pytest.mark.parametrize("kind", PRESERVED)
def test_preserve(schedule, kind):
    make, draw = PRESERVED[kind]

    def scenario(loop):
        w, thing = rotation(), make()
        out = loop(leaf(4), lambda h: torch.sin(h @ w + draw(thing)), 7, preserve=[thing])
        return draw(thing), grads(out.sum(), w), draw(thing)

    matches(scenario, **schedule)


def test_what_is_not_preserved_is_refused_by_name():
    clock = Clock()
    body = lambda s: {"h": torch.sin(s["h"] + clock.tick())}
    out = gradient_checkpointing({"h": leaf(4)}, body, 6, block_size=3)
    with pytest.raises(CheckpointError, match=r"steps 3-5 .* state\['h'\] .* preserve="):
        out["h"].sum().backward()


@pytest.mark.usefixtures("device")
def test_eval_between_the_passes(schedule):
    def scenario(loop):
        cell = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.3))
        out = loop(leaf(8, 4), lambda h: h + torch.sin(cell(h)), 7)
        cell.eval()
        result = grads(out.square().sum(), *cell.parameters())
        return result, list(cell.buffers()), cell[2].training, torch.rand(2)

    matches(scenario, **schedule)


def test_two_loops_share_buffers_that_they_read(schedule):
    def scenario(loop):
        cell = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        body = lambda h: h + torch.sin(cell(h))
        out = loop(loop(leaf(4), body, 5), body, 5)
        return grads(out.sum(), *cell.parameters()), list(cell.buffers())

    matches(scenario, **schedule)


class Locked(nn.Module):
    """Draws one dropout mask, and one noisy weight, for a whole sequence."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))
        self.mask, self.calls = None, 0

    def forward(self, h):
        if self.mask is None:
            self.mask = torch.rand(4)
        if not hasattr(self, "shift"):
            self.shift = torch.rand(4)
        self.calls += 1
        return h + torch.sin(h * self.weight + self.calls + self.shift + torch.rand(4)) * self.mask


def test_attributes_that_a_module_sets(schedule):
    def scenario(loop):
        cell = Locked()
        return grads(loop(leaf(4), cell, 7).sum(), cell.weight), cell.calls, cell.mask, cell.shift

    matches(scenario, **schedule)


def test_lazy_module():
    def scenario(loop):
        cell = nn.LazyLinear(4)
        return grads(loop(leaf(4), lambda h: h + torch.sin(cell(h)), 7).sum(), cell.weight)

    matches(scenario)


def test_autocast_cache_does_not_cut_a_weight_off(device, schedule):
    def scenario(loop):
        cell = nn.Linear(8, 8).float()
        with torch.autocast(device.type, torch.bfloat16):
            start = cell(torch.ones(8).float()).float()
            loss = cell(loop(start, lambda h: h + 0.1 * cell(h), 7)).float().sum()
        return grads(loss, cell.bias)

    matches(scenario, tolerance=3e-2, **schedule)


def test_autocast_around_backward_alone_stays_out_of_the_replay():
    cell, dtypes = nn.Linear(4, 4).float(), set()
    body = lambda h: dtypes.add(cell(h).dtype) or h + cell.bias
    out = gradient_checkpointing(torch.ones(4).float(), body, 5)
    with torch.autocast("cpu", torch.bfloat16):
        out.sum().backward()
    assert dtypes == {torch.float32}


@pytest.mark.parametrize("odd", [float("nan"), float("inf"), 1e300])
def test_odd_numbers_that_both_passes_have(odd):
    w = leaf(4)
    body = lambda s: (torch.sin(s[0] + w), torch.cat([s[0].detach(), torch.tensor([odd])]), odd)
    run = lambda loop: torch.autograd.grad(loop((torch.ones(4),), body, 20)[0].sum(), w)
    assert_same(run(gradient_checkpointing), run(plain_loop))


@pytest.mark.parametrize("odd", [float("nan"), -float("inf")])
def test_odd_numbers_hide_no_difference(odd):
    mask = torch.tensor([odd, 0, 0, 0])
    out = gradient_checkpointing(leaf(4), lambda h: h + mask + is_recomputing(), 5)
    with pytest.raises(CheckpointError, match="different state"):
        out[1:].sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_kernel_that_rounds_differently_each_time(dtype):
    w, order = rotation(64).detach().to(dtype).requires_grad_(), random.SystemRandom()

    def body(h):
        shuffled = order.sample(range(64), 64)
        return torch.sin(h[shuffled] @ w[shuffled])

    run = lambda loop: torch.autograd.grad(loop(torch.ones(64, dtype=dtype), body, 40).sum(), w)
    torch.testing.assert_close(run(gradient_checkpointing), run(plain_loop), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("create_graph", [False, True])
def test_changed_input_that_only_the_ys_see_is_refused(create_graph):
    w, target = rotation(), [1.0]
    step = lambda h, _: (torch.sin(h @ w), {"error": (h - target[0]).square().sum()})
    _, ys = scan(step, leaf(4), length=9)
    target[0] = 2.0
    with pytest.raises(CheckpointError, match=r"y\['error'\]"):
        torch.autograd.grad(ys["error"].sum(), w, create_graph=create_graph)


def test_verification_can_be_turned_off():
    h = leaf(4)
    gradient_checkpointing(
        h, lambda h: h * (1 + is_recomputing()), 3, verify=False
    ).sum().backward()
    assert_same(h.grad, torch.full((4,), 8.0))


def test_surrogate_loss_that_draws_from_an_iterator_is_refused():
    batches = itertools.count()
    body = lambda h: torch.sin(surrogate(lambda h: (h - next(batches)).square().sum(), h))
    out = gradient_checkpointing(leaf(4), body, 7, block_size=3)
    with pytest.raises(CheckpointError, match="surrogate loss"):
        out.sum().backward()


def test_changed_surrogate_loss_of_an_inner_loop_is_refused():
    target = [1.0]
    inner = lambda h: torch.sin(surrogate(lambda h: (h - target[0]).square().sum(), h))
    out = gradient_checkpointing(leaf(4), lambda h: gradient_checkpointing(h, inner, 3), 4)
    target[0] = 2.0
    with pytest.raises(CheckpointError, match="surrogate loss"):
        out.sum().backward()


def test_surrogate_loss_that_draws_random_batches(schedule):
    w, data, h = rotation(), torch.randn(20, 4), leaf(4)
    error = lambda h: (data[torch.randint(20, (5,))] @ h).square().mean()
    torch.manual_seed(0)
    out = gradient_checkpointing(h, lambda h: torch.sin(surrogate(error, h) @ w), 7, **schedule)
    torch.manual_seed(0)
    plain, total = plain_loop((h, 0), lambda s: (torch.sin(s[0] @ w), s[1] + error(s[0])), 7)
    slopes = lambda loss: torch.autograd.grad(loss, [w, h])
    assert_same(slopes(out.sum()), slopes(plain.sum() + total))


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("globally", [True, False])
def test_default_device_and_dtype_are_replayed(globally, order):
    start, dtype, seen = leaf(4), torch.get_default_dtype(), set()

    def body(h):
        made = torch.zeros(1)
        seen.add((is_recomputing(), made.device.type, made.dtype))
        return h.sin()

    try:
        torch.set_default_dtype(torch.bfloat16)
        if globally:
            torch.set_default_device("meta")
            out = gradient_checkpointing(start, body, 5, block_size=2)
        else:
            with torch.device("meta"):
                out = gradient_checkpointing(start, body, 5, block_size=2)
        torch.set_default_dtype(dtype)
        torch.autograd.grad(out.sum(), start, create_graph=order == 2)
        assert torch.get_default_dtype() == dtype
        assert torch.zeros(1).is_meta == globally
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(dtype)
    assert seen == {(False, "meta", torch.bfloat16), (True, "meta", torch.bfloat16)}


@pytest.mark.parametrize("block_size", [4, 16])  # sketches, and copies
@pytest.mark.parametrize("drift", [0, 1e-13, 1e-6])
def test_verification_of_an_inner_block_beside_a_nan(block_size, drift):
    w = rotation()

    def body(state):
        step, h, broken = state
        off = drift if step == 20 and checkpointing.is_recomputing() else 0
        return step + 1, h @ w + off, broken + torch.nan

    _, h, _ = checkpointing.gradient_checkpointing(
        (0, leaf(4), torch.ones(5)), body, 48, block_size
    )
    refusal = pytest.raises(checkpointing.CheckpointError, match=r"different state\[1\]")
    with refusal if drift > 1e-9 else contextlib.nullcontext():
        h.sum().backward()
        assert w.grad.isfinite().all()


def test_a_large_state_written_through_data_is_stored_anew_without_verification():
    def scenario(loop):
        w = leaf(4)

        def body(state):
            h, table = state
            table.data.add_(1)
            return torch.sin(h + w * table[:4].clone()), table

        return grads(loop((leaf(4), torch.zeros(1 << 14)), body, 9)[0].sum(), w)

    matches(scenario, block_size=2, verify=False)


def test_a_replay_keeps_the_order_of_attention_kernels_that_the_first_call_chose():
    first, seen = torch._C._get_sdp_priority_order(), []

    def body(h):
        if not seen:  # CUDA does this once in a process.
            torch._C._set_sdp_priority_order(first[::-1])
        seen.append(torch._C._get_sdp_priority_order())
        return h.sin()

    try:
        checkpointing.gradient_checkpointing(leaf(4), body, 4, 2).sum().backward()
    finally:
        torch._C._set_sdp_priority_order(first)
    assert seen == [first[::-1]] * 8
