"""The contract's cases again, with `compile=True` on every loop.

By default the graphs run unfused. CHECKPOINTING_INDUCTOR=1 compiles them all, in many minutes.
"""

import dataclasses

import pytest

from checkpointing._api import loops
from tests.contract.test_functions import *  # noqa: F403
from tests.contract.test_loop import *  # noqa: F403
from tests.contract.test_schedules import *  # noqa: F403

pytestmark = pytest.mark.filterwarnings("ignore:compile=True")

# These bodies count their calls, change their state's structure or are otherwise impure.
RUN_EAGERLY = {
    "test_ample_budget_recomputes_next_to_nothing",
    "test_body_can_tell_a_replay",
    "test_checkpoints_cost_the_binomial_minimum",
    "test_each_step_captures_a_different_tensor",
    "test_everything_is_freed_without_the_cycle_collector",
    "test_failed_replay_leaves_no_half_gradient_and_restores_the_random_stream",
    "test_impossible_budget_is_refused_early",
    "test_nested_state_with_python_values",
    "test_only_the_checkpoints_and_one_block_are_ever_alive",
    "test_python_and_numpy_randomness",
    "test_sparse_gradient_stays_sparse",
    "test_state_that_grows_in_shape_and_structure",
    "test_surrogate_function_is_lazy_and_runs_once_per_use",
    "test_tensor_that_escapes_the_body_is_never_silently_cut",
}


@pytest.fixture(autouse=True)
def compiling(monkeypatch, request, compiled_graphs):
    if request.node.originalname in RUN_EAGERLY:
        request.node.add_marker("eager")
    settings_of = loops.settings_of
    if "checkpoint_wraps" not in request.node.name:  # a region is no loop
        with_compile = lambda options: dataclasses.replace(settings_of(options), compile=True)
        monkeypatch.setattr(loops, "settings_of", with_compile)
