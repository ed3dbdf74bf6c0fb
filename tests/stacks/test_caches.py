"""Containers that the body updates in place, as it does a key-value cache."""

import collections
import dataclasses
import types

import pytest

from ..oracle import grads, leaf, matches, rotation


@dataclasses.dataclass(slots=True)
class Slotted:
    h: object


SCHEDULES = pytest.mark.parametrize(
    "options",
    [{"block_size": 3}, {"block_size": 3, "checkpoint_last_iter": False}, {"checkpoints": 2}],
    ids=str,
)


@SCHEDULES
@pytest.mark.parametrize("kind", [list, collections.deque])
def test_a_sequence_that_starts_empty_is_filled(kind, options):
    def scenario(loop):
        def body(state):
            h, cache = state
            cache.append(h)
            return (h @ w + 0.1 * sum(cache)).sin(), cache

        h, w, cache = leaf(4), rotation(), kind()
        _, returned = loop((h, cache), body, 8)
        return grads(sum(cache).square().sum(), h, w), list(cache), returned is cache

    matches(scenario, **options)


@SCHEDULES
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, types.SimpleNamespace, Slotted])
@pytest.mark.parametrize("in_place", [True, False])
def test_the_callers_container_is_left_as_by_the_plain_loop(kind, in_place, options):
    keyed = issubclass(kind, dict)
    get, put = (kind.__getitem__, kind.__setitem__) if keyed else (getattr, setattr)

    def scenario(loop):
        def body(state):
            h = (get(state[0], "h") @ w).sin()
            if not in_place:
                return [kind(h=h)]
            put(state[0], "h", h)
            return [state[0]]

        h, w = leaf(4), rotation()
        given = kind(h=h)
        (returned,) = loop([given], body, 40)
        return grads((get(given, "h") + get(returned, "h")).sum(), h, w), returned is given

    matches(scenario, **options)
