"""Runs a schedule without tensors, to check it and to count what it costs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from .actions import (
    Action,
    Advance,
    Free,
    Load,
    Progress,
    Record,
    Reverse,
    Schedule,
    Store,
)

_START = Progress()


class ScheduleError(Exception):
    """A schedule asked for something impossible, or left work undone."""


@dataclass(frozen=True, slots=True)
class Forecast:
    """What both passes cost together."""

    executions: int  # steps run by `Advance` and `Record`
    recordings: int  # as many as there are `Reverse`s
    loads: int
    stores: int  # without state 0
    peak: int  # of `stored states * state + recorded steps * step`


class Moment(NamedTuple):
    """An action, where it began, and what is held after it."""

    action: Action
    position: int | None  # of the working state before the action, if there was one
    stored: int
    recorded: int


def walk(schedule: Schedule, length: int, at: Progress = _START) -> Iterator[Moment]:
    """Check and yield each action of both passes, from `at` on. The loop ends at `length`."""
    machine = _Machine(at)
    for action in schedule.forward(at):
        if isinstance(action, Load | Reverse):
            raise ScheduleError(f"{action} in the forward pass")
        if isinstance(action, Advance | Record) and action.stop > length:
            if machine.position != length:
                yield machine.run(replace(action, stop=length))
            break
        yield machine.run(action)
    if machine.position != length:
        raise ScheduleError(f"the forward pass ended at {machine.position}, not at {length}")

    for action in schedule.backward(machine.turn_back(length)):
        yield machine.run(action)
    if machine.unreversed:
        raise ScheduleError(f"the steps before {machine.unreversed} were never reversed")
    if machine.stored != {0}:
        raise ScheduleError(f"states {sorted(machine.stored - {0})} were never freed")


def simulate(
    schedule: Schedule,
    length: int,
    *,
    state: int = 1,
    step: int = 0,
    memory: int | None = None,
    at: Progress = _START,
) -> Forecast:
    """Check both passes from `at` on, within `memory` if given, and return what they cost.

    With the default sizes, `memory` and the peak count stored states.
    """
    executions = recordings = loads = stores = 0
    peak = state
    for action, position, stored, recorded in walk(schedule, length, at):
        match action:
            case Advance(stop) | Record(stop):
                assert position is not None
                executions += stop - position
            case Reverse():
                recordings += 1
            case Load():
                loads += 1
            case Store():
                stores += 1
            case Free():
                continue  # It adds nothing, and may be on the way down to a lower limit.
        used = stored * state + recorded * step
        if memory is not None and used > memory:
            raise ScheduleError(
                f"after {action}, {stored} states and {recorded} recorded steps take {used}, "
                f"more than the memory of {memory}"
            )
        peak = max(peak, used)
    return Forecast(executions, recordings, loads, stores, peak)


class _Machine:
    """What the engine holds, as positions."""

    def __init__(self, at: Progress) -> None:
        self.position: int | None = at.position
        self.stored = set(at.stored)
        self.recording = (
            range(0) if at.recorded_from is None else range(at.recorded_from, at.position)
        )
        self.unreversed: int | None = None

    def turn_back(self, length: int) -> Progress:
        self.position, self.unreversed = None, length
        start = self.recording.start if self.recording else None
        return Progress(length, tuple(sorted(self.stored)), start)

    def run(self, action: Action) -> Moment:
        before = self.position
        if fault := self._fault(action):
            raise ScheduleError(f"{action}: {fault}")
        match action:
            case Advance(stop):
                self.position, self.recording = stop, range(0)
            case Record(stop):
                assert before is not None
                self.recording = range(self.recording.start if self.recording else before, stop)
                self.position = stop
            case Reverse(start):
                self.position, self.recording, self.unreversed = None, range(0), start
            case Store(position):
                self.stored.add(position)
                self.recording = range(0)
            case Load(position):
                self.position = position
            case Free(position):
                self.stored.remove(position)
        return Moment(action, before, len(self.stored), len(self.recording))

    def _fault(self, action: Action) -> str | None:
        match action:
            case Advance(stop) | Record(stop):
                if self.position is None:
                    return "there is no working state"
                if stop <= self.position:
                    return f"the working state is already at {self.position}"
                if self.unreversed is not None and stop > self.unreversed:
                    return f"the steps from {self.unreversed} on are already reversed"
            case Reverse(start, stop):
                if not self.recording:
                    return "nothing is recorded"
                if range(start, stop) != self.recording:
                    return f"the recording is from {self.recording.start} to {self.recording.stop}"
                if stop != self.unreversed:
                    return f"the gradient is at {self.unreversed}"
            case Store(position):
                if position != self.position:
                    return f"the working state is at {self.position}"
                if position in self.stored:
                    return "that state is already stored"
            case Load(position) | Free(position) if position not in self.stored:
                return "that state is not stored"
            case Load() if self.recording:
                return "a recording is waiting to be reversed"
            case Free(0):
                return "state 0 must stay"
        return None
