import functools
import itertools
import random
from unittest import mock

import pytest
import torch
from torch import nn

from checkpointing import CheckpointError, is_recomputing, profile
from checkpointing._memory import profiler, trial

ROWS, WIDTH = 16, 8
UNIT = ROWS * WIDTH * 8  # the bytes of `zeros()`


@pytest.fixture(autouse=True)
def one_round(monkeypatch):
    monkeypatch.setattr(profiler, "_MOST_ROUNDS", 1)


def zeros(*steps):
    return torch.zeros(*steps, ROWS, WIDTH, dtype=torch.float64)


def weight():
    return torch.randn(WIDTH, WIDTH, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("steps", [1, 50])
@pytest.mark.parametrize("learn_xs", [False, True])
def test_nodes_and_bytes_are_those_of_a_step_after_the_first_few(steps, learn_xs):
    w = weight()

    def step(h, x):
        h = torch.tanh(torch.sin(h.cos() @ w + x))
        return h, h.sum()

    found = profile(step, zeros(), zeros(steps).requires_grad_(learn_xs))
    # The first step has no `cos` node. And `cos` saves what the `tanh` before it has saved.
    assert [(node.name, node.saved_bytes) for node in found.nodes] == [
        ("SumBackward0", 0),
        ("TanhBackward0", UNIT),
        ("SinBackward0", UNIT),
        ("AddBackward0", 0),
        ("MmBackward0", UNIT),
        ("CosBackward0", 0),
    ]
    assert (found.state_bytes, found.saved_bytes) == (UNIT, 3 * UNIT)
    assert found.leaves == (("w", (WIDTH, WIDTH), w.nbytes),)


def test_time_is_charged_where_it_is_spent(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(trial, "clock", lambda: now[0])

    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            now[0] += 2
            return h.clone()

        @staticmethod
        def backward(ctx, grad):
            now[0] += 5
            return grad

    w = weight()
    found = profile(lambda h: Slow.apply(h @ w).sin(), zeros())
    assert (found.forward_seconds, found.backward_seconds, found.accumulate_seconds) == (2, 5, 0)
    times = {node.name: node.seconds for node in found.nodes}
    assert times == {"SinBackward0": 0, "SlowBackward": 5, "MmBackward0": 0}


def test_accumulation_is_timed_where_there_are_leaves(monkeypatch):
    monkeypatch.setattr(trial, "clock", itertools.count().__next__)
    w = weight()
    assert profile(lambda h: h @ w, zeros()).accumulate_seconds == 1
    assert profile(torch.sin, zeros().requires_grad_()).accumulate_seconds == 0


def test_clock_waits_for_the_accelerator():
    with (
        mock.patch.object(torch, "accelerator") as accelerator,
        mock.patch.object(torch, "get_device_module"),
    ):
        trial.clock()
    accelerator.synchronize.assert_called_once()


def test_leaves_are_named_as_the_step_knows_them():
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.float64))
            self.unused = nn.Parameter(weight())

        def forward(self, h):
            return self.layers(h)

    cell, table, hidden = Cell(), {"a": [weight()]}, itertools.repeat(weight())

    def step(bound, h, default=weight()):  # noqa: B008
        return cell(h) @ table["a"][0] @ bound @ default @ next(hidden)

    names = lambda body: {leaf.name for leaf in profile(body, zeros()).leaves}
    assert names(cell) == {"layers.0.weight"}
    assert names(cell.forward) == {"self.layers.0.weight"}
    expected = {"cell.layers.0.weight", "table['a'][0]", "bound", "default", None}
    assert names(functools.partial(step, weight())) == expected


def test_steps_without_xs_and_along_other_dims():
    w, xs = weight(), {"a": zeros(4).movedim(0, -1)}
    found = [
        profile(lambda h: h @ w, zeros()),
        profile(lambda h, _: (h @ w, None), zeros()),
        profile(lambda h, x: (h @ w, x["a"].view(h.shape)), zeros(), xs, dim=-1),
    ]
    assert [[node.name for node in each.nodes] for each in found] == [["MmBackward0"]] * 3


def test_step_without_gradients():
    found = profile(lambda n: n + 1, torch.tensor(0))
    assert (found.nodes, found.leaves, found.saved_bytes, found.state_bytes) == ((), (), 0, 8)


@pytest.mark.parametrize("inner", ["none", "grad", "backward"])
@pytest.mark.parametrize("fails", [False, True])
def test_nothing_of_the_callers_changes(inner, fails):
    w, norm, fired = weight(), nn.BatchNorm1d(WIDTH, dtype=torch.float64), []
    derived, generator = w.sin(), torch.Generator().manual_seed(0)
    derived.retain_grad()
    w.grad = grad = torch.ones_like(w)
    for tensor in (w, derived, norm.weight):
        tensor.register_hook(fired.append)
    init = {"h": zeros() @ w, "count": torch.tensor(0), "log": []}
    xs, calls = zeros(20), itertools.count()

    def step(state, x):
        assert is_recomputing()
        state["count"] += 1
        state["log"].append(None)
        noise = torch.rand(()) + torch.rand((), generator=generator) + random.random()
        state["h"] = norm(state["h"].mul_(0.5) @ w @ derived + noise + x)
        if inner == "grad":
            torch.autograd.grad(w.square().sum(), w)
        elif inner == "backward":
            w.square().sum().backward()
        if fails and next(calls) == 6:
            raise ZeroDivisionError
        return state, None

    def everything():
        tensors = [*norm.buffers(), init["h"], init["count"], xs, grad]
        tensors += [torch.get_rng_state(), generator.get_state()]
        return [t.tolist() for t in tensors], random.getstate(), list(init["log"])

    before = everything()
    if fails:
        with pytest.raises(ZeroDivisionError):
            profile(step, init, xs)
    else:
        assert len(profile(step, init, xs).leaves) == 4
    assert everything() == before
    assert w.grad is grad and derived.grad is None and norm.weight.grad is None and not fired
    (derived.sum() + init["h"].sum()).backward()  # their graphs and hooks are still there
    assert len(fired) == 2


@pytest.mark.parametrize("write", ["add_", "fill_"])
def test_large_captured_tensor_is_restored(write):
    w, total = weight(), zeros(100)

    def body(h):
        getattr(total, write)(1)
        return h @ w

    profile(body, zeros())
    assert not total.any()


def test_a_write_that_cannot_be_undone_is_reported():
    w, total = weight(), torch.ones(4).to_sparse()
    with pytest.warns(UserWarning, match="not restored") as caught:
        profile(lambda h: (total.mul_(2), h @ w)[1], zeros())
    assert caught[0].filename == __file__


def test_works_without_grad_and_leaves_no_file(tmp_path):
    w = weight()
    with torch.no_grad():
        assert profile(lambda h: h @ w, zeros(), offload=tmp_path).saved_bytes == UNIT
    assert not list(tmp_path.iterdir())


def test_prints_every_part():
    w = weight()
    lines = [line.split() for line in str(profile(lambda h: h @ w, zeros())).splitlines()]
    assert ["saved", "activations", "1.0", "KiB"] in lines
    assert ["w", "(8,", "8)", "512", "B"] in lines
    assert lines[-1][:3] == ["MmBackward0", "(16,", "8)"]


def test_bad_arguments_are_named():
    step = lambda h, x: (h, None)
    with pytest.raises(TypeError, match="step_fn"):
        profile(zeros(), step)
    with pytest.raises(TypeError, match="dim"):
        profile(step, zeros(), zeros(3), dim=0.5)
    with pytest.raises(ValueError, match="xs"):
        profile(step, zeros(), zeros(0))
    with torch.inference_mode(), pytest.raises(CheckpointError, match="inference mode"):
        profile(step, zeros())
