"""By default the forward pass treats a loop of any length alike: one call a step, with a graph."""

import sys
import tracemalloc

import numpy as np
import pytest
import torch

from checkpointing import CheckpointError, gradient_checkpointing, is_recomputing
from tests.oracle import grads, leaf, matches, rotation

pytestmark = pytest.mark.parametrize("steps", [20, 199, 200, 600])


def test_the_body_runs_once_a_step_with_grad_and_without_a_profile_hook(steps, schedule):
    w, seen = rotation(), []

    def body(h):
        seen.append((torch.is_grad_enabled(), sys.getprofile(), is_recomputing()))
        return h @ w

    gradient_checkpointing(leaf(4), body, steps, **schedule)
    assert seen == [(True, sys.getprofile(), False)] * steps


def test_a_weight_that_only_a_few_middle_steps_use(steps):
    def scenario(loop):
        w, rare, h = rotation(), leaf(4), leaf(4)
        body = lambda s: (s[0] + 1, s[1] @ w + (rare.sin() if 0 <= s[0] - steps // 2 < 3 else 0))
        return grads(loop((0, h), body, steps)[1].sum(), w, rare, h)

    matches(scenario, block_size=16)


def test_a_loss_that_the_body_keeps_outside_the_state_is_refused_and_not_lost(steps):
    w, kept = rotation(), {}

    def body(h):
        kept["loss"] = h.square().sum()
        return h @ w

    out = gradient_checkpointing(leaf(4), body, steps)
    with pytest.raises(CheckpointError, match="left the loop's body"):
        (out.sum() + kept["loss"]).backward()


def test_under_the_torch_profiler_with_stacks(steps):
    def scenario(loop):
        w, h = rotation(), leaf(4)
        with torch.profiler.profile(with_stack=True):
            return grads(loop(h, lambda h: h @ w, steps).sum(), w, h)

    matches(scenario, block_size=16)


def test_an_array_that_the_body_can_reach_is_not_copied(steps):
    w, array = rotation(), np.zeros(4_000_000)
    tracemalloc.start()
    try:
        body = lambda h: h @ w * array.ndim
        gradient_checkpointing(leaf(4), body, steps, memory_budget="1MB").sum().backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < array.nbytes / 4
