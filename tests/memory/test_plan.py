import dataclasses
import re
import sys

import pytest
import torch

from checkpointing import CheckpointError, plan, profile, scan
from checkpointing._memory.report import Overheads

W = torch.eye(32, dtype=torch.float64).roll(1, 0).requires_grad_()
INIT = torch.ones(64, 32, dtype=torch.float64)


def step(h, _):
    return torch.sin(torch.dropout(h, 0.1, True) @ W), None


@pytest.fixture(scope="module")
def found():
    return profile(step, INIT)


@pytest.mark.parametrize("budget", ["250kB", "400kB", "1MB", "1GB"])
def test_plan_is_what_the_loop_does(found, budget):
    calls = []
    counted = lambda h, x: calls.append(None) or step(h, x)
    torch.autograd.grad(scan(counted, INIT, length=100, memory_budget=budget)[0].sum(), W)
    planned = plan(found, 100, budget)
    assert planned.executions == pytest.approx(len(calls), rel=0.03)
    assert planned.peak_bytes <= planned.memory_budget


def test_refusal_is_the_loops_and_names_a_budget_that_does(found):
    with pytest.raises(CheckpointError) as ours:
        plan(found, 100, 1000)
    with pytest.raises(CheckpointError) as loops:
        scan(step, INIT, length=100, memory_budget=1000)
    assert str(ours.value) == str(loops.value)
    least = int(re.search(r"is (\d+) bytes", str(ours.value))[1])
    assert plan(found, 100, least).peak_bytes == least
    with pytest.raises(CheckpointError):
        plan(found, 100, least - 1)


def test_time_follows_from_the_executions_and_overheads(found):
    times = {"forward_seconds": 1, "backward_seconds": 2, "accumulate_seconds": 1}
    ideal = dataclasses.replace(found, **times, _overheads=Overheads(0, 0, 0))
    tight, ample = plan(ideal, 100, "400kB"), plan(ideal, 100, "1GB")
    assert (ample.seconds, ample.slowdown) == (400, 1)
    assert (tight.seconds, tight.slowdown) == (tight.executions + 300, tight.seconds / 400)
    for overheads in (Overheads(1, 0, 0), Overheads(0, 1, 0), Overheads(0, 0, 1)):
        slower = dataclasses.replace(ideal, _overheads=overheads)
        assert plan(slower, 100, "400kB").seconds > tight.seconds


def test_loops_of_every_length_are_charged_for_measuring_each_step(found):
    slow = dataclasses.replace(found, _overheads=Overheads(1e6, 0, 0))
    for length in (100, 1000):
        assert plan(slow, length, "1MB").seconds == pytest.approx(length * 1e6)


def test_a_billion_steps_are_planned_without_walking_them(found):
    planned = plan(found, 10**9, "10 MiB")
    assert 2 * 10**9 < planned.executions < 10**10
    assert str(planned).startswith("1,000,000,000 steps in 10.0 MiB")
    assert f"{planned.slowdown:.2f}x" in str(planned)


def test_drawing_shows_every_step_and_this_plan(found):
    pytest.importorskip("matplotlib").use("agg")
    planned = plan(found, 100, "400kB")
    schedule, curve = planned.draw().axes
    steps = {
        lines.get_label(): sum(end[1] - start[1] for start, end in lines.get_segments())
        for lines in schedule.collections
    }
    assert steps["forward"] + steps["forward, recorded"] == planned.executions
    assert steps["forward, recorded"] == -steps["backward"] == 100
    assert curve.lines[1].get_xydata().tolist() == [[planned.peak_bytes / 2**20, planned.slowdown]]


def test_drawing_without_matplotlib_names_the_extra(found, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "checkpointing._memory.drawing", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r"\[plot\]"):
        plan(found, 10, "1GB").draw()


def test_bad_arguments_are_named(found):
    with pytest.raises(TypeError, match="profile must"):
        plan(step, 10, "1GB")
    with pytest.raises(ValueError, match="length"):
        plan(found, 0, "1GB")
    with pytest.raises(ValueError, match="memory_budget"):
        plan(found, 10, "plenty")
