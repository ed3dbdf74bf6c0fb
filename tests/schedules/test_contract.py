"""What the engine relies on in every schedule."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpointing._schedules import (
    Advance,
    Binomial,
    Doubling,
    Free,
    Load,
    Mixed,
    Online,
    OnlineMixed,
    Progress,
    Reverse,
    Uniform,
    simulate,
    walk,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

SCHEDULES = {
    "uniform": lambda length: Uniform(length, 4),
    "keep_last": lambda length: Uniform(length, 4, keep_last=True),
    "doubling": lambda length: Doubling(),
    "binomial": lambda length: Binomial(length, 3),
    "online": lambda length: Online(3),
    "mixed": lambda length: Mixed(length, 20, 3, 2),
    "online_mixed": lambda length: OnlineMixed(20, 3, 2),
}
every_schedule = pytest.mark.parametrize("make", SCHEDULES.values(), ids=SCHEDULES)


@st.composite
def progress(draw):
    position = draw(st.integers(0, 60))
    stored = tuple(sorted({0} | draw(st.sets(st.integers(0, position), max_size=20))))
    if stored[-1] < position and draw(st.booleans()):
        return Progress(position, stored, draw(st.integers(stored[-1], position - 1)))
    return Progress(position, stored)


@st.composite
def sizes(draw):
    state, step = draw(st.integers(0, 12)), draw(st.integers(1, 12))
    return {"memory": state + step + draw(st.integers(0, 100)), "state": state, "step": step}


class BackwardOnly:
    """Only the backward pass of a schedule."""

    def __init__(self, schedule):
        self.backward = schedule.backward

    def forward(self, at):
        return iter(())


@every_schedule
def test_an_empty_loop_does_nothing(make):
    assert not list(walk(make(0), 0))


@every_schedule
def test_a_state_is_freed_as_soon_as_it_is_last_loaded(make):
    actions = [moment.action for moment in walk(make(45), 45)]
    last_loads = {a.position: i for i, a in enumerate(actions) if isinstance(a, Load)}
    assert all(actions[i + 1] == Free(position) for position, i in last_loads.items() if position)


@seeded
@given(progress())
def test_goes_backward_from_any_progress(at):
    for make in SCHEDULES.values():
        simulate(BackwardOnly(make(at.position)), at.position, at=at)


@seeded
@given(progress(), st.integers(0, 8), st.integers(1, 8), st.integers(0, 10))
def test_goes_backward_within_a_limit_that_the_progress_nearly_fills(at, state, step, spare):
    length, states = at.position, len(at.stored)
    recorded = 0 if at.recorded_from is None else length - at.recorded_from
    memory = max(states * state + recorded * step, state + step) + spare
    limit = {"memory": memory, "state": state, "step": step}
    for schedule in Mixed(length, **limit), OnlineMixed(**limit):
        simulate(BackwardOnly(schedule), length, at=at, **limit)
    for schedule in Binomial(length, states), Online(states):
        simulate(BackwardOnly(schedule), length, at=at, memory=states)


@seeded
@given(progress(), st.integers(0, 80), sizes())
def test_goes_forward_from_any_progress_with_room_for_the_span(at, remaining, limit):
    length = at.position + remaining
    for schedule in Mixed(length, **limit), OnlineMixed(**limit):
        simulate(schedule, length, at=at, **limit)
        assert schedule.span >= 1
        in_forward = lambda moment: not isinstance(moment.action, Load | Reverse)
        for action, _, stored, _ in itertools.takewhile(in_forward, walk(schedule, length, at)):
            if isinstance(action, Advance):
                assert stored * limit["state"] + schedule.span * limit["step"] <= limit["memory"]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Uniform(-1, 2), "length"),
        (lambda: Uniform(5, 0), "block_size"),
        (lambda: Binomial(5, 0), "checkpoints"),
        (lambda: Online(0), "checkpoints"),
        (lambda: Mixed(5, 9, -1, 1), "state"),
        (lambda: Mixed(5, 9, 1, 0), "step"),
        (lambda: OnlineMixed(1, 1, 1), "memory"),
    ],
)
def test_bad_arguments_are_named(make, name):
    with pytest.raises(ValueError, match=name):
        make()
