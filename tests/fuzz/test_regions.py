"""Generated loops give what the plain loop gives when each step is under `checkpoint`."""

import collections
from unittest import mock

from hypothesis import given, seed, settings

from checkpointing import CheckpointError, checkpoint
from tests.fuzz import programs
from tests.fuzz.test_programs import _CASES, _SEED, _assert_close, _settings, _short, pytestmark
from tests.oracle import seeded

__all__ = ["pytestmark"]


def check(program):
    observe = lambda _: programs.observe(program, plain=True)
    try:
        expected = seeded(observe, None)
    except RuntimeError:
        return "the plain loop raises"
    step, worlds = programs._step, []

    def region(program, world, *args):
        worlds.append(world)
        return checkpoint(lambda *args: step(program, world, *args))(*args)

    try:
        with mock.patch.object(programs, "_step", region):
            actual = seeded(observe, None)
    except CheckpointError:
        if program.change in ("gate", "adapter") and program.uses(program.change):
            return "refused: an entry of a dict has changed"
        if program.uses("slope"):
            return "refused: a gradient goes through the history of arguments that have died"
        if program.container == "same list" and "closure" in str(program.instructions):
            return "refused: it reads through a closure a container that later calls change"
        raise
    finally:
        for world in worlds:  # It holds results that no backward reaches, and those hold it.
            vars(world).clear()
    _assert_close(actual, expected)
    return "same"


def test_any_program_of_regions_matches_the_plain_loop():
    @seed(_SEED)
    @settings(_settings, max_examples=_CASES // 2)
    @given(_short)
    def check_one(program):
        outcomes[check(program)] += 1

    outcomes = collections.Counter()
    check_one()
    assert outcomes["same"] > 0.9 * outcomes.total()
