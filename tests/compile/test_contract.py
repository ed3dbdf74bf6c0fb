"""The contract's cases again, with `compile=True` on every loop.

The graphs run unfused, and the slow tests run some cases once more through Inductor.
CHECKPOINTING_INDUCTOR=1 compiles them all, in many minutes.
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

# Each of these gives Inductor another kind of graph.
ALSO_FUSED = {
    "test_autocast_is_replayed_and_weights_train_after_the_loop_too",
    "test_batch_norm_statistics_advance_once_a_step",
    "test_body_takes_its_own_gradient",
    "test_body_updates_its_state_in_place",
    "test_body_uses_torch_func",
    "test_dropout_and_the_random_stream_afterwards",
    "test_own_generator",
    "test_scan_of_a_two_layer_rnn",
    "test_scan_with_nested_inputs_and_outputs_along_another_dim",
    "test_schedule_changes_no_result",
    "test_surrogate_loss_equals_adding_the_loss_and_trains_its_head",
    "test_weight_that_the_loss_ignores_keeps_no_gradient",
    "test_while_loop_stops_on_its_data",
}


def pytest_generate_tests(metafunc):
    if metafunc.function.__name__ in ALSO_FUSED:
        fused = pytest.param("fused", marks=pytest.mark.slow)
        metafunc.parametrize("compiling", ["unfused", fused], indirect=True)


def test_the_listed_cases_exist():
    assert (RUN_EAGERLY | ALSO_FUSED) - globals().keys() == set()


@pytest.fixture(autouse=True)
def compiling(monkeypatch, request, compiled_graphs):
    if getattr(request, "param", None) == "fused":
        monkeypatch.setenv("CHECKPOINTING_INDUCTOR", "1")
        request.getfixturevalue("no_fallback")  # A wrong kernel is replaced, with only a warning.
    if request.node.originalname in RUN_EAGERLY:
        request.node.add_marker("eager")
    settings_of = loops.settings_of
    if "checkpoint_wraps" not in request.node.name:  # a region is no loop
        with_compile = lambda options: dataclasses.replace(settings_of(options), compile=True)
        monkeypatch.setattr(loops, "settings_of", with_compile)
