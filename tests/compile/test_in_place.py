"""A kernel writes into a large buffer or a running sum, and does not copy it in each step."""

import functools
import re

import pytest
import torch

import checkpointing
from benchmarks.measure import tensor_peak_of
from checkpointing._compile import kernels, stepper
from checkpointing._loop.loop import Settings
from tests.oracle import grads, leaf, rotation, scan_matches

pytestmark = [
    pytest.mark.usefixtures("no_fallback"),
    pytest.mark.filterwarnings("ignore:the loop saves"),
]


def record(buffer, h, t):
    buffer[t] = h
    return h.sum()


def record_a_part(buffer, h, t):
    buffer[t, :, 1] = h[:, 0].detach()
    return buffer[t - 1].sum()


def ring(buffer, h, t):
    before = buffer[t % 5].clone()
    buffer[t % 5] += h
    buffer[(t + 2) % 5] = before.sin()
    return (before * buffer[t % 5].clone()).sum()


def return_a_row(buffer, h, t):
    before = buffer[0].clone()
    buffer[t % 2] = h
    return before


def save_it_whole(buffer, h, t):
    buffer[t] = h
    return buffer.clone().sin().sum()


IN_PLACE, COPIED = [record, record_a_part, ring], [return_a_row, save_it_whole]


def through(write, scan):
    w, first = rotation(), torch.randn(800, 3, 4)

    def step(state, t):
        h, buffer = state
        y = write(buffer, h, t)
        return (h @ w + 0.01 * y.sin(), buffer), y

    (h, buffer), ys = scan(step, (leaf(3, 4), first), torch.arange(40))
    return buffer, first, ys, grads(h.square().sum() + buffer.sin().sum() + ys.sum(), w)


def check(write):
    scan_matches(functools.partial(through, write), compile=True, block_size=13)
    newest = next(reversed(kernels._cache.values()))
    assert newest.forward.updated == [1] * (write in IN_PLACE)


@pytest.mark.parametrize("fewest_native", [2, 99])
@pytest.mark.parametrize("write", IN_PLACE + COPIED)
def test_a_buffer_in_the_state(write, fewest_native, compiled_graphs, monkeypatch):
    monkeypatch.setattr(stepper, "_FEWEST_NATIVE", fewest_native)
    check(write)


@pytest.mark.slow
@pytest.mark.parametrize("write", IN_PLACE)
def test_inductor_writes_into_the_buffer(write):
    check(write)


# Each gives a step's update from the state, the step's indices and two weights of 120 by 120.
WEIGHT_USES = {
    "product": lambda h, x, w, v: h @ w + h @ v.T,
    "elementwise": lambda h, x, w, v: (h[0] * w).sin().mean(0) + (h[1] * v.T).cos().mean(0),
    "tied": lambda h, x, w, v: w[x] + h.sin() @ w.T + v.T[x] + h @ v,
    "mixed": lambda h, x, w, v: h @ w + (h[0] * w).sin().mean(0) + v[x] * (h[1] * v).cos().mean(),
    "one gradient for two": lambda h, x, w, v: h @ (w + v),
    "one sum for two": lambda h, x, w, v: (h[0] * (w + v)).sin().mean(0),
    "a sum in another": lambda h, x, w, v: (h[0] * (w + v)).sin().mean(0) + h @ v,
    "single precision": lambda h, x, w, v: (h.float() @ w.float() + v.float()[x]).double(),
}


def with_weights(name, is_batched, scan):
    w, v, h = leaf(120, 120), leaf(120, 120), leaf(2, 120)
    step = lambda h, x: (h + 0.1 * (WEIGHT_USES[name](h, x, w, v) / 11).sin(), h.square().sum())
    out = scan(step, h, torch.randint(120, (30, 2)))[1]
    cotangent = torch.randn(*[3] * is_batched, 30)
    found = torch.autograd.grad(out, (w, v, h), cotangent, is_grads_batched=is_batched)
    return [2 + grad / grad.abs().max() for grad in found]


def check_weights(name, is_batched, monkeypatch):
    monkeypatch.setattr(Settings, "window_bytes", 60_000)
    scenario = functools.partial(with_weights, name, is_batched)
    scan_matches(scenario, 1e-5 if "single" in name else 1e-9, compile=True, block_size=20)


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("name", WEIGHT_USES)
def test_the_gradients_of_large_weights(name, is_batched, compiled_graphs, monkeypatch):
    check_weights(name, is_batched, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["elementwise", "tied", "mixed"])
def test_inductor_adds_to_the_gradients_of_large_weights(name, monkeypatch):
    check_weights(name, False, monkeypatch)


@pytest.mark.host
@pytest.mark.parametrize("name", ["product", "tied"])
def test_a_budget_holds_with_large_weights(name, compiled_graphs):
    w, v, xs = leaf(600, 600), leaf(600, 600), torch.randint(600, (60, 2))
    step = lambda h, x: (h + 0.1 * (WEIGHT_USES[name](h, x, w, v) / 25).sin(), None)

    def run(budget):
        out = checkpointing.scan(step, leaf(2, 600), xs, compile=True, memory_budget=budget)[0]
        torch.autograd.grad(out.sum(), (w, v))

    with pytest.raises(checkpointing.CheckpointError, match="smallest") as refusal:
        run(1000)
    budget = int(1.05 * int(re.search(r"would do is (\d+)", str(refusal.value))[1]))
    for _ in range(2):
        run(budget)
    assert tensor_peak_of(lambda: run(budget), "cpu") * 2**20 <= budget


def test_a_table_with_permuted_dimensions(compiled_graphs):
    def scenario(scan):
        table, xs = leaf(5, 5, 5), torch.randint(5, (20, 2))
        step = lambda h, x: (h + 0.1 * (table.permute(1, 2, 0)[x] * h).sin(), x)
        return grads(scan(step, leaf(2, 5, 5), xs)[0].square().sum(), table)

    scan_matches(scenario, compile=True)
