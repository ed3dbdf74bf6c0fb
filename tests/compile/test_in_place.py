"""A kernel writes into a large buffer of the state, and does not copy it in each step."""

import functools

import pytest
import torch

from checkpointing._compile import kernels, stepper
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
    assert newest.forward._updated == [1] * (write in IN_PLACE)


@pytest.mark.parametrize("fewest_native", [2, 99])
@pytest.mark.parametrize("write", IN_PLACE + COPIED)
def test_a_buffer_in_the_state(write, fewest_native, compiled_graphs, monkeypatch):
    monkeypatch.setattr(stepper, "_FEWEST_NATIVE", fewest_native)
    check(write)


@pytest.mark.slow
@pytest.mark.parametrize("write", IN_PLACE)
def test_inductor_writes_into_the_buffer(write):
    check(write)
