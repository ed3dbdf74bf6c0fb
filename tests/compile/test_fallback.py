"""A body that does not repeat runs eagerly: with one warning if compiling was asked for."""

import contextlib
import functools
import gc
import io
import random
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import checkpointing
from checkpointing._compile import kernels, stepper
from tests.oracle import grads, leaf, matches, rotation

pytestmark = pytest.mark.usefixtures("compiled_graphs")

LOG = []


class Counting(nn.Module):
    steps = 0

    def forward(self, h):
        self.steps += 1
        return h * (2 if self.steps > 8 else 1)


class Logging(nn.Module):
    def forward(self, h):
        LOG.append(None)
        return h


def with_hook(h):
    h.register_hook(lambda g: g * 0.9)
    return h


def shout(h):
    print("step")
    return h


def counted():
    count = 0

    def body(h):
        nonlocal count
        count += 1
        return h

    return body


def hooked_module():
    module, seen = nn.Identity(), []
    module.register_forward_hook(lambda *_: seen.append(None))
    return module


def from_iterator():
    ones = iter([1.0] * 1000)
    return lambda h: h * next(ones)


def into_array():
    array = np.zeros(1)
    return lambda h: (np.add(array, 1, out=array), h)[1]


GRAPH_BREAKS = {
    "branch": (lambda: lambda h: h if h.sum() > 0 else -h, "reads a tensor's value"),
    "item": (lambda: lambda h: h + h.sum().item(), "reads a tensor's value"),
    "tolist": (lambda: lambda h: h + h.tolist()[0], "reads a tensor's value"),
    "mask": (lambda: lambda h: h + h[h > 0].sum(), "shape depends on values"),
    "python random": (lambda: lambda h: h + random.random(), "random numbers"),
    "numpy random": (lambda: lambda h: h + np.random.rand(), "random numbers"),
    "attribute": (Counting, "changes a Python"),
    "global": (Logging, "changes a Python list"),
    "nonlocal": (counted, "outer variable 'count'"),
    "module hook": (hooked_module, "changes a Python list"),
    "iterator": (from_iterator, "iterator"),
    "array": (into_array, "changes a Python ndarray"),
    "print": (lambda: shout, "print"),
    "clock": (lambda: lambda h: h + 0 * time.time(), "time"),
    "tensor hook": (lambda: with_hook, "hook"),
    "replay flag": (lambda: lambda h: (checkpointing.is_recomputing(), h)[1], "is_recomputing"),
    "lazy surrogate": (
        lambda: lambda h: checkpointing.SurrogateLoss.apply(lambda t: t[0].sum(), h)[0],
        "SurrogateLoss",
    ),
}


def warnings_of(scenario, **options):
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        matches(scenario, **options)
    return [str(warning.message) for warning in caught]


def through(make, steps, loop):
    w, h, extra = rotation(), leaf(4), make()
    return grads(loop(h, lambda h: torch.sin(extra(h @ w)), steps).sum(), w, h)


@pytest.mark.parametrize("name", GRAPH_BREAKS)
@pytest.mark.eager
def test_graph_break_is_named_once(name, compiled_graphs):
    make, reason = GRAPH_BREAKS[name]
    (message,) = warnings_of(functools.partial(through, make, 12), compile=True, block_size=5)
    assert reason in message
    assert not compiled_graphs


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda s: (f"{s[0]}.", s[1].sin()), "Python value or the structure at state[0]"),
        (lambda s: (s[0], torch.cat([s[1], s[1][:1].sin()])), "shape"),
    ],
)
@pytest.mark.eager
def test_changing_state_is_named(body, reason):
    def scenario(loop):
        h = leaf(4)
        return grads(loop((0, h), body, 9)[1].sum(), h)

    (message,) = warnings_of(scenario, compile=True)
    assert reason in message


def test_a_collection_is_not_taken_for_the_body(compiled_graphs):
    count = counted()
    callback = lambda phase, _: count(phase)

    def littering(h):
        return h * len([[] for _ in range(5000)]) / 5000

    gc.callbacks.append(callback)
    try:
        assert not warnings_of(functools.partial(through, lambda: littering, 12), compile=True)
    finally:
        gc.callbacks.remove(callback)
    assert compiled_graphs and gc.isenabled()


@pytest.mark.parametrize("is_leaf", [False, True])
@pytest.mark.eager
def test_captured_tensor_that_only_a_gradient_reaches(is_leaf):
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda ctx, used, unread: used.clone())
        backward = staticmethod(lambda ctx, grad: (grad, grad))

    def scenario(loop):
        w, source, h = rotation(), leaf(4), leaf(4)
        unread = source if is_leaf else source.exp()
        body = lambda h: StraightThrough.apply(h @ w, unread)
        return grads(loop(h, body, 14).sum(), w, source, h)

    (message,) = warnings_of(scenario, compile=True, block_size=20)
    assert "hides it" in message


@pytest.mark.eager
def test_failing_compiler(monkeypatch):
    def fail(graph, *options):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(stepper, "inductor_kernel", fail)
    (message,) = warnings_of(functools.partial(through, nn.Identity, 12), compile=True)
    assert "No working C++ compiler" in message


def test_number_that_changes_every_iteration_stops_compiling(monkeypatch):
    monkeypatch.setattr(kernels, "_MOST_VARIANTS", 2)
    run = lambda rate: functools.partial(through, lambda: lambda h: h * rate, 5)
    messages = [warnings_of(run(rate), compile=True) for rate in (0.9, 0.8, 0.7, 0.9)]
    assert [len(found) for found in messages] == [0, 0, 1, 0]


def test_condition_that_later_changes_what_the_body_reads_is_refused():
    w, scale = rotation(), [1.0]

    def condition(state):
        if state[0] == 8:
            scale[0] = 2.0
        return state[0] < 12

    body = lambda s: (s[0] + 1, torch.sin(s[1] @ w * scale[0]))
    with pytest.raises(checkpointing.CheckpointError, match="cond_fn changed"):
        checkpointing.while_loop(condition, body, (torch.tensor(0), leaf(4)), compile=True)


def long_loop(make, loop):
    w, h, extra = rotation(), leaf(4), make()
    return grads(loop(h, lambda h: h @ w + 0.01 * torch.sin(extra(h * 1)), 200).sum(), w, h)


@pytest.mark.parametrize("name", GRAPH_BREAKS)
def test_a_graph_break_is_no_concern_of_a_loop_that_is_not_compiled(name):
    assert not warnings_of(functools.partial(long_loop, GRAPH_BREAKS[name][0]), block_size=16)


@pytest.mark.parametrize("switch", ["value", "grad mode"])
def test_long_loop_finds_a_weight_that_only_a_late_step_uses(switch):
    def scenario(loop):
        w, late, h = rotation(), leaf(4), leaf(4)

        def body(s):
            used = s[0] > 150 if switch == "value" else s[1].requires_grad
            return s[0] + 1, s[1] @ w + (late.sin() if used else 0)

        return grads(loop((torch.tensor(0), h), body, 200)[1].sum(), w, late, h)

    matches(scenario, block_size=16)


@pytest.mark.eager
def test_warning_points_at_the_line():
    def body(h):
        return h + h.sum().item()

    (message,) = warnings_of(functools.partial(through, lambda: body, 12), compile=True)
    assert f"at {__file__}:{body.__code__.co_firstlineno + 1}. " in message


@pytest.mark.eager
def test_anomaly_mode_is_named():
    with torch.autograd.set_detect_anomaly(True):
        (message,) = warnings_of(functools.partial(through, nn.Identity, 12), compile=True)
    assert "anomaly mode" in message
