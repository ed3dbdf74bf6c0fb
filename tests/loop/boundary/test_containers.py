"""The body is given the caller's own containers."""

import collections
import types

import pytest
import torch

from checkpointing import CheckpointError, gradient_checkpointing
from tests.oracle import grads, leaf, matches, refuses, rotation


class Rebuilt:
    """It is copied through its constructor."""

    def __init__(self, h):
        self.h = h

    def __reduce__(self):
        return Rebuilt, (self.h,)


KINDS = {
    "dict": (lambda h: {"h": h}, lambda c: c["h"], lambda c, h: c.update(h=h)),
    "list": (lambda h: [h], lambda c: c[0], lambda c, h: c.__setitem__(0, h)),
    "deque": (lambda h: collections.deque([h], 2), lambda c: c[-1], lambda c, h: c.append(h)),
    "object": (
        lambda h: types.SimpleNamespace(h=h),
        lambda c: c.h,
        lambda c, h: setattr(c, "h", h),
    ),
    "constructed": (Rebuilt, lambda c: c.h, lambda c, h: setattr(c, "h", h)),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("writer", ["state", "closure"])
def test_a_container_that_the_body_also_captures(options, kind, writer):
    make, get, put = KINDS[kind]

    def scenario(loop):
        def body(given):
            one, other = (given, state) if writer == "state" else (state, given)
            put(one, get(one) @ w)
            put(one, get(one) + 0.1 * torch.sin(get(other)))
            return given

        w, x = rotation(), leaf(4)
        state = make(x * 1)
        is_returned, h = loop(state, body, 20) is state, get(state)
        h.sum().backward(retain_graph=True)
        return is_returned, grads(h.sum(), w, x), get(state) is h

    matches(scenario, **options)


def test_a_captured_counter_in_the_state(options):
    def scenario(loop):
        def body(state):
            state[0]["steps"] += 1
            return state[0], state[1] @ w + torch.sin(state[1] * counts["steps"] / 200)

        w, counts = rotation(), {"steps": 0}
        return grads(loop((counts, leaf(4)), body, 20)[1].sum(), w), counts

    matches(scenario, **options)


@pytest.mark.parametrize("dropped_at", [0, 7])
def test_a_container_that_is_changed_and_then_dropped(schedule, dropped_at):
    def scenario(loop):
        def body(state):
            state["h"], state["step"] = torch.sin(state["h"] @ w), state["step"] + 1
            return dict(state) if state["step"] > dropped_at else state

        w, x = rotation(), leaf(4)
        state = {"h": leaf(4), "step": 0, "other": (other := x * 1)}
        h = loop(state, body, 20)["h"]
        return state["h"].detach(), state["step"], state["other"] is other, grads(h.sum(), w)

    matches(scenario, **schedule)


def test_a_dropped_container_that_later_steps_read():
    def scenario(loop):
        def body(given):
            given["h"], given["step"] = given["h"] @ w, given["step"] + 1
            given = dict(given) if given["step"] > 3 else given
            given["h"] = given["h"] + 0.1 * state["h"]
            return given

        w, state = rotation(), {"h": leaf(4), "step": 0}
        return grads(loop(state, body, 20)["h"].sum(), w)

    refuses(scenario, "outside the state")


def test_a_failing_body_leaves_the_callers_tensors_in_its_containers():
    def body(state):
        raise CheckpointError("stop")

    state = [h := leaf(4) * 1]
    with pytest.raises(CheckpointError, match="stop"):
        gradient_checkpointing(state, body, 3)
    assert state[0] is h


def _captured_dict(loop, x):
    def body(given):
        given["h"] = torch.sin(given["h"])
        given["h"] = given["h"] + 0.5 * state["h"]
        return given

    state = {"h": x * 1}
    return loop(state, body, 12)["h"].sum()


def test_a_captured_container_under_torch_func():
    values = lambda loop: torch.func.vmap(lambda x: _captured_dict(loop, x))(torch.randn(3, 4))
    matches(values)
    gradient = lambda loop: torch.func.grad(lambda x: _captured_dict(loop, x))(torch.randn(4))
    refuses(gradient, "uses other tensors|gave a different")


@pytest.mark.filterwarnings("ignore:compile=True")
def test_a_captured_container_with_compile(compiled_graphs):
    matches(lambda loop: grads(_captured_dict(loop, x := leaf(4)), x), compile=True)


def test_a_key_that_a_step_has_computed():
    def scenario(loop):
        return loop((leaf(4), {}), lambda state: (h := state[0].sin(), {h: 1}), 8)

    refuses(scenario, "has as a key a tensor that a step has computed")


def test_a_key_that_was_computed_before_the_loop():
    def scenario(loop):
        w = rotation()
        key = w * 2
        state = loop({key: leaf(4)}, lambda state: {key: torch.sin(state[key] @ key)}, 20)
        return grads(state[key].sum(), w)

    matches(scenario)
