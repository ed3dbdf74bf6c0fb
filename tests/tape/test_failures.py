"""Whatever fails, and wherever, nothing is left behind and no gradient is wrong."""

import contextlib
import gc
import itertools
import os
import sys
import traceback

import pytest
import torch
import torch.nn.functional as F

import checkpointing
from checkpointing import CheckpointError, _native, rematerialize
from checkpointing._tape import ordering, region, tape
from checkpointing._torch import modes
from tests.oracle import assert_same, leaf, rotation

PACKAGE = os.path.dirname(checkpointing.__file__)


def assert_nothing_is_left():
    leaf(1).sum().backward()  # After a failed backward, the engine holds its nodes until the next.
    gc.collect()
    native = _native.implementation()
    assert not native.has_callbacks() and not native.is_pool_installed()
    assert modes.saved_tensor_hooks() is None and not modes.dispatch_modes()
    assert torch.autograd.is_multithreading_enabled() and torch.is_grad_enabled()
    assert "numpy" not in vars(torch.Tensor)
    assert "saved_tensors" not in vars(torch.autograd.function.BackwardCFunction)


def gradient(within):
    torch.manual_seed(0)
    w, h, bias = rotation(), leaf(4, 4), torch.zeros(4)
    with within():
        for _ in range(3):
            h = torch.sin(F.dropout(h @ w, 0.1) + bias.add_(1))
    return torch.autograd.grad(h.sum(), w)


@contextlib.contextmanager
def failing_at_call(number, error):
    """Raises in the package's Python function that is called after that many others."""
    calls = itertools.count()

    def trace(frame, event, _):
        names = {f.f_code.co_name for f, _ in traceback.walk_stack(frame)}
        is_exempt = names & {"__del__", "release", "take_back", "_add"}  # A finalizer cannot raise.
        is_start = frame.f_lasti <= 8 and frame.f_code.co_filename.startswith(PACKAGE)
        if is_start and not is_exempt and next(calls) == number:
            raise error

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


@pytest.mark.host
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("spacing", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_a_failure_at_any_point_is_raised_and_leaves_nothing(error, spacing):
    within, expected = lambda: rematerialize(block_size=7), gradient(contextlib.nullcontext)
    gradient(within)
    gc.collect()
    gc.freeze()  # This keeps the many collections short.
    stride = spacing * (7 if _native.implementation().NAME == "native" else 37)
    try:
        for number in itertools.count(error is KeyboardInterrupt, stride):
            with contextlib.suppress(error), failing_at_call(number, error):
                assert_same(gradient(within), expected)
                break
            assert_nothing_is_left()
    finally:
        gc.unfreeze()
    assert number > 200


@pytest.mark.parametrize("failing_call", range(8))
def test_the_program_goes_on_after_a_failure_to_store(failing_call, monkeypatch):
    calls, store = itertools.count(), tape.Tape.store

    def store_or_fail(*args):
        if next(calls) == failing_call:
            raise torch.OutOfMemoryError("full")
        store(*args)

    monkeypatch.setattr(tape.Tape, "store", store_or_fail)
    w, h, failures = rotation(), leaf(4, 4), 0
    plain = h
    with rematerialize(block_size=3):
        for _ in range(13):
            try:
                h = torch.sin(h @ w).cos()
            except torch.OutOfMemoryError:
                failures += 1
    for _ in range(12):
        plain = torch.sin(plain @ w).cos()
    assert failures == 1
    assert_same(*(torch.autograd.grad(result.sum(), w) for result in (h, plain)))


def test_an_operator_that_raises_is_caught_inside_the_region():
    def run(within):
        torch.manual_seed(0)
        w, h = rotation(), leaf(4, 4)
        with within():
            for _ in range(9):
                h = h @ w
                with pytest.raises(RuntimeError):
                    h.detach().add_(torch.ones(5))
                h = h.sin()
        return torch.autograd.grad(h.sum(), w)

    assert_same(run(lambda: rematerialize(block_size=5)), run(contextlib.nullcontext))


@pytest.mark.parametrize("when", ["before", "backward"])
def test_the_capture_of_a_cuda_graph_is_refused(when, monkeypatch):
    def capture():
        for module in (ordering, region, tape):
            monkeypatch.setattr(module, "is_capturing_a_graph", lambda: True)

    with pytest.raises(CheckpointError, match="CUDA graph"):
        capture() if when == "before" else None
        with rematerialize(block_size=4):
            total = sum(leaf(4).cos().sin().sum() for _ in range(9))
        capture()
        total.backward()


def test_a_generator_or_a_coroutine_cannot_be_decorated():
    def steps():
        yield

    async def later():
        pass

    for function in (steps, later):
        with pytest.raises(CheckpointError, match="around the code that consumes it"):
            rematerialize()(function)


@pytest.mark.host
def test_a_very_long_chain_is_freed_without_recursion():
    h = leaf(1)
    with rematerialize(block_size=10**6), torch.no_grad():
        with torch.enable_grad():
            saved = h.sin().sin()
        for _ in range(100_000 if _native.implementation().NAME == "native" else 3000):
            h = h + 1
    del h, saved
    assert_nothing_is_left()


def test_an_interrupt_without_grad_does_not_wait_for_the_end_of_the_region(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(tape.Tape, "why_not_recorded_without_grad", interrupt)
    h, steps = torch.ones(4), 0
    with pytest.raises(KeyboardInterrupt), rematerialize(), torch.no_grad():
        while (steps := steps + 1) < 100:
            h = h.sin()
    assert steps < 3
