"""The simulator counts correctly, and can fail."""

from dataclasses import dataclass

import pytest

from checkpointing._schedules import (
    Advance,
    Forecast,
    Free,
    Load,
    Record,
    Reverse,
    ScheduleError,
    Store,
    simulate,
    walk,
)


@dataclass
class Script:
    first: list
    second: list

    def forward(self, at):
        return iter(self.first)

    def backward(self, at):
        return iter(self.second)


FORWARD = [Advance(2), Store(2), Advance(4)]
LAST = [Load(2), Free(2), Record(4), Reverse(2, 4)]
FIRST = [Load(0), Record(1), Record(2), Reverse(0, 2)]


def test_counts():
    trace = simulate(Script(FORWARD, LAST + FIRST), 4, state=10, step=7, memory=24)
    assert trace == Forecast(executions=8, recordings=2, loads=2, stores=1, peak=24)


def test_walk_cuts_the_forward_pass_and_shows_each_action():
    assert list(walk(Script([Record(9), Store(9)], [Reverse(0, 3)]), 3)) == [
        (Record(3), 0, 1, 3),
        (Reverse(0, 3), None, 1, 0),
    ]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([Load(0)], [], "in the forward pass"),
        ([Record(4), Reverse(0, 4)], [], "in the forward pass"),
        ([Advance(3)], [], "ended at 3"),
        ([Advance(2), Advance(2)], [], "already at 2"),
        ([Advance(2), Store(1)], [], "working state is at 2"),
        ([Store(0)], [], "already stored"),
        ([Free(0)], [], "state 0 must stay"),
        ([Free(1)], [], "not stored"),
        (FORWARD, [Load(1)], "not stored"),
        (FORWARD, [Record(4)], "no working state"),
        (FORWARD, [*LAST, Record(4)], "no working state"),
        (FORWARD, [Reverse(2, 4)], "nothing is recorded"),
        ([Record(4), Store(4)], [Reverse(0, 4)], "nothing is recorded"),
        ([Record(1), Advance(2), Record(4)], [Reverse(0, 4)], "recording is from 2 to 4"),
        ([Record(4)], [Load(0)], "recording is waiting"),
        (FORWARD, FIRST, "gradient is at 4"),
        (FORWARD, [*LAST, Load(0), Record(3)], "already reversed"),
        (FORWARD, LAST, "before 2 were never reversed"),
        (FORWARD, [Load(0), Record(4), Reverse(0, 4)], r"\[2\] were never freed"),
    ],
)
def test_each_fault_is_named(first, second, message):
    with pytest.raises(ScheduleError, match=message):
        simulate(Script(first, second), 4)


@pytest.mark.parametrize(("memory", "culprit"), [(19, "Store"), (23, "Record")])
def test_overrun_is_named(memory, culprit):
    with pytest.raises(ScheduleError, match=f"after {culprit}.*more than the memory"):
        simulate(Script(FORWARD, LAST + FIRST), 4, state=10, step=7, memory=memory)
