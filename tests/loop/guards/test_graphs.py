"""A replay that gives the same values through another graph is refused."""

import itertools
import types

import pytest
import torch
from torch import nn

from checkpointing import CheckpointError, checkpoint, gradient_checkpointing
from tests.oracle import grads, leaf, matches, rotation

ANOTHER_GRAPH = "different autograd graph"


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("at", [0, 4, 9])
def test_a_detach_in_one_step_of_the_forward_pass(schedule, at, create_graph):
    w, calls = rotation(), itertools.count()

    def body(s):
        h = torch.sin((s[0].detach() if next(calls) == at else s[0]) @ w)
        return h, s[1] + h.sum()

    _, total = gradient_checkpointing((leaf(4), leaf()), body, 14, **schedule)
    if "memory_budget" in schedule and not create_graph:  # Nothing is replayed.
        torch.autograd.grad(total, w)
        return
    with pytest.raises(CheckpointError, match=f"step {at} gave a {ANOTHER_GRAPH}"):
        torch.autograd.grad(total, w, create_graph=create_graph)


@pytest.mark.parametrize("static", [False, True])
def test_adapters_that_start_at_zero_and_take_turns(static):
    adapters, calls = [torch.zeros(4, requires_grad=True) for _ in range(2)], itertools.count()
    body = lambda h: torch.sin(h + adapters[next(calls) % 2])
    out = gradient_checkpointing(leaf(4), body, 9, block_size=3, static=static)
    with pytest.raises(CheckpointError, match="other captured tensors"):
        out.sum().backward()


def test_a_change_inside_an_inner_region():
    w, settings = rotation(), {"truncate": True}
    inner = checkpoint(lambda h: h + torch.sin((h.detach() if settings["truncate"] else h) @ w))
    out = gradient_checkpointing(leaf(4), inner, 7, block_size=3)
    settings["truncate"] = False
    with pytest.raises(CheckpointError, match=ANOTHER_GRAPH):
        out.sum().backward()


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, factor):
        ctx.factor = factor
        return h.clone()

    @staticmethod
    def backward(ctx, grad):
        return -ctx.factor * grad, None


@pytest.mark.parametrize(
    "estimator",
    [
        Reversal.apply,
        lambda h, tau: h.detach() + (h / tau - (h / tau).detach()),
        lambda h, tau: h.detach().add(h - h.detach(), alpha=tau),
    ],
)
def test_a_constant_that_only_the_gradient_sees(estimator):
    w, config = rotation(), types.SimpleNamespace(tau=2.0)
    out = gradient_checkpointing(leaf(4), lambda h: estimator(h, config.tau) @ w, 7, block_size=3)
    config.tau = 0.5
    with pytest.raises(CheckpointError, match=r"the constant 2\.0"):
        out.sum().backward()


def test_where_a_boundary_lies_is_no_difference(schedule):
    def scenario(loop):
        w, kick = rotation(), leaf(4)

        def body(s):
            view, carried, h = s
            view.add_(torch.sin(h + carried + kick))
            return torch.cat([view, h])[1:5], kick, torch.sin(view.clone() @ w)

        return grads(loop((leaf(4) * 1, leaf(4), leaf(4)), body, 11)[2].sum(), w, kick)

    matches(scenario, **schedule)


def test_a_scripted_cell_that_is_optimised_after_its_first_calls():
    def scenario(loop):
        cell = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()))
        out = loop(leaf(5, 4), lambda h: h + cell(h), 9)
        cell.eval()
        return grads(out.square().sum(), *cell.parameters()), list(cell.buffers())

    matches(scenario)
