"""One or two cases of each kind of fault in a loop that runs its body again. Mend the kind."""

import copy
import gc
import io
import os
import queue
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import checkpointing
from tests.oracle import (
    assert_same,
    grads,
    leaf,
    matches,
    refuses,
    rotation,
    scan_matches,
)

lengths = pytest.mark.parametrize("steps", [12, 250])


def added_mib(setup, run):
    """What `run` adds to a fresh process's peak."""
    program = f"""
import numpy as np, torch
from checkpointing import scan
size = lambda key: next(int(l.split()[1]) for l in open("/proc/self/status") if key in l) / 1024
w = torch.tensor(0.9, requires_grad=True)
warm = scan(lambda h, _: (torch.sin(h * w), h[:2]), torch.ones(4), length=210, memory_budget="1MB")
warm[1].sum().backward()
{setup}
open("/proc/self/clear_refs", "w").write("5")
before = size("VmRSS")
{run}
print(size("VmHWM") - before)
"""
    env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "16384"}
    return float(subprocess.check_output([sys.executable, "-c", program], env=env))


# The replay gives the same values through another graph.


@lengths
def test_truncation_by_a_counter_outside_the_state(steps):
    def scenario(loop):
        w, count = rotation(), 0

        def body(state):
            nonlocal count
            count += 1
            h = torch.sin((state[0].detach() if count % 7 == 0 else state[0]) @ w) + 0.1
            return h, state[1] + h.sum()

        return grads(loop((torch.ones(4), torch.zeros(())), body, steps)[1], w)

    refuses(scenario, "different autograd graph")


def test_hook_that_adds_zeros_is_removed_before_backward():
    def scenario(loop):
        cell, shift = nn.Linear(4, 4), torch.zeros(4, requires_grad=True)
        with cell.register_forward_hook(lambda _, args, out: out + shift):
            end = loop(torch.ones(4), lambda h: h + torch.sin(cell(h)), 12)
        return grads(end.sum(), shift, cell.weight)

    matches(scenario)


def test_straight_through_temperature_is_rebound_before_backward():
    def scenario(loop):
        w, total = rotation(), 0
        for tau in (2.0, 0.5):
            body = lambda h: h + F.gumbel_softmax(h @ w, tau=tau, hard=True)
            total = total + loop(torch.zeros(4), body, 12)[0]
        return grads(total, w)

    matches(scenario)


def test_cached_parametrization_around_the_loop():
    def scenario(loop):
        cell = parametrizations.spectral_norm(nn.Linear(16, 16))
        with parametrize.cached():
            end = loop(torch.ones(16), lambda h: h + torch.sin(cell(h)), 12)
        return grads(end.sum(), *cell.parameters()), list(cell.buffers())

    matches(scenario)


# A guess about later steps, or a search that gives up and assumes the best.


@lengths
def test_weight_used_in_a_few_middle_steps(steps):
    def scenario(scan):
        w, kick, flags = rotation(), leaf(4), torch.zeros(steps, dtype=torch.bool)
        flags[steps // 4 : steps // 3] = True

        def step(h, flag):
            (on,) = map(torch.Tensor.tolist, [flag])
            return h @ w + kick if on else h @ w, h.sum()

        return grads(scan(step, torch.ones(4), flags)[0].sum(), kick)

    scan_matches(scenario)


def test_state_tensors_related_through_a_long_history():
    def scenario(loop):
        start = leaf(3)
        a = b = start * 1
        for _ in range(600):
            b = b * 1.0001

        def body(state):
            (slope,) = torch.autograd.grad((state[0] * state[1]).sum(), state[0], create_graph=True)
            return state[0] - 0.1 * slope, state[1]

        return grads(loop((a, b), body, 1)[0].sum(), start)

    refuses(scenario, "reaches back")


def test_under_the_profiler_with_stacks():
    def scenario(loop):
        w = rotation()
        with torch.profiler.profile(with_stack=True):
            return grads(loop(torch.ones(4), lambda h: h @ w, 200).sum(), w)

    matches(scenario)


# A write that the version counter does not see happens twice.


def test_large_buffer_updated_through_data():
    def scenario(loop):
        cell = nn.Linear(64, 64)
        cell.register_buffer("average", torch.zeros(512, 64))

        def body(h):
            h = torch.tanh(cell(h))
            cell.average.data.mul_(0.99).add_(h.detach(), alpha=0.01)
            return h

        return grads(loop(torch.ones(64), body, 12).sum(), cell.weight), cell.average

    matches(scenario)


# Other people's types.


def test_traced_module():
    def scenario(loop):
        cell = torch.jit.trace(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.ones(4))
        return grads(loop(torch.ones(4), lambda h: h + cell(h), 12).sum(), *cell.parameters())

    matches(scenario)


def test_distribution_as_y():
    step = lambda h, x: (h + x, torch.distributions.Normal(h + x, 1.0))
    _, stacked = checkpointing.scan(step, leaf(3), torch.randn(50, 3))
    assert stacked.batch_shape == (50, 3)


def test_copy_of_a_model_with_a_checkpointed_part_has_weights_of_its_own():
    model = nn.Sequential(nn.Linear(4, 4))
    model.run = checkpointing.checkpoint(model[0])
    twin = copy.deepcopy(model)
    twin.run(torch.ones(4)).sum().backward()
    assert model[0].weight.grad is None and twin[0].weight.grad is not None
    assert list(model.state_dict()) == ["0.weight", "0.bias"]
    torch.save(model, io.BytesIO())


def test_state_from_the_last_window_is_detached_in_the_body():
    def scenario(loop):
        w, h = rotation(), torch.ones(4)
        body = lambda s: (s[0] + 1, torch.sin((s[1].detach() if s[0] == 0 else s[1]) @ w))
        for _ in range(3):
            _, h = loop((0, h), body, 12)
            h.sum().backward()
        return w.grad

    matches(scenario)


def test_failure_that_only_a_replay_meets_says_so():
    w, gains = rotation(), queue.SimpleQueue()
    for _ in range(12):
        gains.put(1.0)
    body = lambda h: h @ w * gains.get_nowait()
    end = checkpointing.gradient_checkpointing(torch.ones(4), body, 12, 3)
    with pytest.raises(Exception) as failure:
        end.sum().backward()
    told = " ".join([str(failure.value), *getattr(failure.value, "__notes__", [])])
    assert isinstance(failure.value, checkpointing.CheckpointError) or "rematerialize" in told


# The memory is not saved, and nothing says so.


def test_fast_weights_left_in_a_module():
    net, x, alive = nn.Linear(8, 8, bias=False), torch.randn(64, 8), []
    start = net.weight

    def body(w):
        net._parameters["weight"] = w
        hidden = net(x).tanh()
        alive.append(weakref.ref(hidden.untyped_storage()))
        w = w - 0.1 * torch.autograd.grad(hidden.square().mean(), w, create_graph=True)[0]
        net._parameters["weight"] = w
        return w

    end = checkpointing.gradient_checkpointing(start, body, 100, 10)
    assert sum(ref() is not None for ref in alive) <= 20
    actual = torch.autograd.grad(end.square().sum(), start)
    plain = checkpointing.gradient_checkpointing(start, body, 100, 0)
    assert_same(actual, torch.autograd.grad(plain.square().sum(), start))


def test_result_kept_on_the_module_does_not_keep_earlier_loops():
    cell, inputs = nn.RNNCell(4, 4), []
    for _ in range(4):
        xs = torch.randn(12, 4)
        inputs.append(weakref.ref(xs.untyped_storage()))
        cell.last, _ = checkpointing.scan(lambda h, x: (cell(x, h), None), torch.zeros(4), xs)
    gc.collect()
    assert [ref() for ref in inputs[:-1]] == [None] * 3


@pytest.mark.slow
def test_y_is_a_slice_of_the_state():
    step = "lambda h, _: (h := torch.sin(h * w), h[:4])"
    run = f"scan({step}, h, length=1000, memory_budget='8 MiB')[1].sum().backward()"
    assert added_mib("h = torch.randn(1 << 16)", run) < 12


@pytest.mark.slow
@pytest.mark.parametrize(
    "holds",
    ["cell.register_buffer('table', torch.ones(10 << 18))", "cell.data = np.ones(10 << 20)"],
)
def test_constants_within_reach_are_not_stored_with_every_state(holds):
    run = "scan(lambda h, _: (cell(h), None), torch.ones(4), length=400)[0].sum().backward()"
    assert added_mib(f"cell = torch.nn.Linear(4, 4); {holds}", run) < 25
