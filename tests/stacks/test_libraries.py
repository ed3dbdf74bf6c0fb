"""Loops with the types and hooks of other libraries."""

import pytest
import torch
from torch import nn

from checkpointing import scan
from tests.oracle import assert_same, grads, leaf, matches, rotation

pytestmark = pytest.mark.ecosystem


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("kind", ["dict", "class"])
def test_a_tensordict_as_the_state(kind, in_place, schedule):
    import tensordict

    @tensordict.tensorclass
    class State:
        h: torch.Tensor

    make = State if kind == "class" else tensordict.TensorDict

    def scenario(loop):
        w, h = rotation(), leaf(3, 4)

        def body(state):
            h = torch.sin(state.get("h") @ w)
            return state.set("h", h) if in_place else make(h=h, batch_size=[3])

        given = make(h=h, batch_size=[3])
        out = loop(given, body, 8)
        return grads(out.get("h").sum(), w, h), given.get("h"), out is given

    matches(scenario, **schedule)


def test_a_tensordict_as_y():
    import tensordict

    step = lambda h, _: (h.sin(), tensordict.TensorDict(h=h, batch_size=[3]))
    _, ys = scan(step, h := leaf(3, 4), length=5)
    assert ys.batch_size == (5, 3)
    assert_same(ys[1]["h"], h.sin())


def test_opacus_finds_the_same_per_sample_gradients(schedule):
    from opacus import GradSampleModule

    def scenario(loop):
        cell = GradSampleModule(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
        loop(leaf(5, 4), lambda h: h + cell(h), 7).square().mean().backward()
        return [(weight.grad, weight.grad_sample) for weight in cell.parameters()]

    matches(scenario, **schedule)
