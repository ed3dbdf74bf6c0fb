"""Generated loops give what the plain loop gives. `FUZZ_CASES=20000` makes it a long run."""

import collections
import os
import re

import pytest
import torch
from hypothesis import HealthCheck, Phase, event, given, seed, settings
from hypothesis import strategies as st

from checkpointing import CheckpointError, rematerialize
from checkpointing._compile import kernels
from tests.fuzz import programs
from tests.fuzz.programs import Instruction, Program, observe
from tests.oracle import seeded


def _any(choices):
    return st.sampled_from(list(choices))


_instructions = st.builds(
    Instruction,
    _any(["rotate", "in place", "alias", *programs.OPERATIONS]),
    st.integers(0, 3),
    st.integers(0, 3),
    _any([*programs.CAPTURES, *programs.COUNTED]),
    _any(["always", "always", *programs.WHEN]),
)
_schedules = _any(
    [{}]
    + [
        {"block_size": n, "checkpoint_last_iter": last}
        for n in (1, 2, 3, 40)
        for last in (True, False)
    ]
    + [{"checkpoints": n} for n in (2, 3, 6)]
    + [{"memory_budget": size} for size in ("300kB", "700kB", "1GB")]
)
_extras = _any([{}, {}, {}, {"offload": None}, {"offload": "disk"}, {"verify": False}])
_short = st.builds(
    Program,
    starts=st.lists(_any(programs.STARTS), min_size=1, max_size=4),
    container=_any(programs.CONTAINERS),
    instructions=st.lists(_instructions, min_size=1, max_size=5),
    y=_any([0, 1, 2, None]),
    front=_any(programs.FRONTS),
    steps=st.integers(1, 9),
    options=st.builds(lambda one, other: one | other, _schedules, _extras),
    used=st.lists(_any([True, True, False]), min_size=5, max_size=5),
    derivative=_any(programs.DERIVATIVES),
    wanted=st.integers(0, 1023),
    counts=st.just(True),
    change=_any(["nothing"] * 3 + programs.CHANGES),
    afterwards=st.lists(st.tuples(_any(programs.AFTERWARDS), st.integers(0, 3)), max_size=2),
)


def _sized(program, size):
    if size == "long":
        return program._replace(steps=210)
    if size == "static":
        front = "scan" if program.front == "while" else program.front
        instructions = [i._replace(when="always") for i in program.instructions[:3]]
        options = program.options | {"static": True}
        return program._replace(
            steps=12, counts=False, front=front, instructions=instructions, options=options
        )
    return program


_programs = st.builds(_sized, _short, _any(["short"] * 169 + ["static"] * 30 + ["long"]))


def excuses(program):
    """Words from the refusals that this program may meet, because no replay could reproduce it."""
    if program.uses("in place"):
        yield from ("shares memory", "updated in place")
        if program.carries_a_capture:
            yield "gave a different"  # it writes to a captured tensor through the state
        if program.carries_a_capture or program.uses("nested"):
            yield "forward pass did not use"  # and so gives that tensor a graph
    if program.uses("slope"):
        yield "reaches back"
        if program.carries_a_capture:
            yield from ("also captures", "would bypass")
            yield "gave a different"  # it has a proxy, or meets another boundary
        if program.uses("hook"):
            yield "would bypass"  # the hook stays behind a boundary
        if "memory_budget" in program.options:
            yield "gave a different"  # it reaches back across a boundary that only the replay has
    if program.uses("hook") and program.derivative == "second":
        yield "registers a tensor hook"
    afterwards = {what.split()[0] for what, _ in program.afterwards}
    if "update" in afterwards and (program.carries_a_capture or program.uses("slope")):
        yield from ("updated in place", "gave a different")  # it reaches a captured tensor
    if program.derivative == "second" and program.uses("retain"):
        yield "called retain_grad"
    if program.derivative == "second" and program.uses("closure", "inspect"):
        yield from ("gave a different", "forward pass did not use")  # it replays with copies
    has_views = program.uses("view", "view of a capture", "capture")
    is_in_parts = program.derivative == "second" or "compile" in program.options or has_views
    if is_in_parts and (afterwards & {"hook", "retain"} or program.uses("retain")):
        yield "only a part"
    if program.uses("in place") and afterwards & {"hook", "use"}:
        yield "given to a loop as its state"
    if program.change in ("gate", "adapter") and program.uses(program.change):
        yield from ("different autograd graph", "forward pass did not use", "gave a different")
        yield "static=True promises"
    if "static" in program.options and program.uses("own module"):
        yield from ("static=True promises", "gave a different")  # It breaks the promise.
    if "memory_budget" in program.options:
        yield "too small"


def _close(actual, expected, room):
    """Many times quicker than `assert_close`."""
    if isinstance(expected, (list, tuple)):
        return len(actual) == len(expected) and all(
            _close(*pair, room) for pair in zip(actual, expected)
        )
    if isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
        return actual.shape == expected.shape and bool(torch.allclose(actual, expected, 1e-7, room))
    return type(actual) is type(expected) and actual == expected


def check(program):
    """Returns how the case ended."""
    if "gave a different" in excuses(program):  # such refusals come from verification
        program = program._replace(options=program.options | {"verify": True})
    if program.uses("penalty", "lazy penalty"):
        # The loop adds the term of a state tensor that the loss ignores. The plain loop loses it.
        program = program._replace(used=[True] * len(program.used))

    def check_alive(count):
        """Only a tail, or a result that the body leaves in an attribute, may keep a graph."""
        keeps_a_tail = program.options.get("checkpoint_last_iter") is False or (
            program.options.keys() & {"checkpoints", "memory_budget"}
        )
        assert keeps_a_tail or program.uses("kept", "retain") or count == 0

    try:
        expected = seeded(lambda plain: observe(program, plain), True)
    except RuntimeError:
        return "the plain loop raises"
    try:
        actual = seeded(lambda plain: observe(program, plain, check_alive), False)
    except CheckpointError as refusal:
        for words in excuses(program):
            if words in str(refusal):
                return f"refused: {words}"
        raise
    except RuntimeError as error:
        if program.uses("in place") and program.carries_a_capture and hasattr(error, "__notes__"):
            return "a replay raises"  # It writes to a captured tensor's proxy through the state.
        # The state's gradient is computed even where only a part of it leads to what is wanted.
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            seeded(lambda plain: observe(program._replace(derivative="backward"), plain), True)
        return "a full backward of the plain loop raises"
    _assert_close(actual, expected)
    return "same"


def check_rematerialized(program):
    """The program's plain loop under `rematerialize`, which may refuse nothing."""
    block_size = 1 + program.wanted % 41
    options = (
        {"memory_budget": 400 + 9 * block_size}
        if block_size % 4 == 0
        else {"block_size": block_size}
    )
    within = lambda: rematerialize(**options)
    try:
        expected = seeded(lambda plain: observe(program, plain), True)
    except RuntimeError:
        return "the plain loop raises"
    for _ in range(3):  # A program whose later steps are larger outgrows the first figure.
        try:
            actual = seeded(lambda plain: observe(program, plain, within=within), True)
            break
        except CheckpointError as refusal:
            if (least := re.search(r"would do is (\d+)", str(refusal))) is None:
                raise
            options["memory_budget"] = 2 * int(least[1])
    _assert_close(actual, expected)
    return "same"


def _assert_close(actual, expected):
    sizes = [float(grad.detach().abs().max()) for grad in expected["grads"] if grad is not None]
    assert actual.keys() == expected.keys()
    for name in expected:
        assert _close(actual[name], expected[name], 1e-9 * max([1, *sizes])), name


_SEED, _CASES = int(os.environ.get("FUZZ_SEED", "0")), int(os.environ.get("FUZZ_CASES", "300"))
_settings = settings(database=None, deadline=None, suppress_health_check=list(HealthCheck))
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*memory_budget", "ignore:compile=True", "ignore:Lazy"
)


def test_any_program_matches_the_plain_loop():
    """A program's excuses allow a refusal, so the share of refusals is bounded too."""

    @seed(_SEED)
    @settings(_settings, max_examples=_CASES)
    @given(_programs)
    def check_one(program):
        outcomes[check(program)] += 1

    outcomes = collections.Counter()
    check_one()
    print(outcomes)
    refused = sum(count for outcome, count in outcomes.items() if outcome.startswith("refused"))
    assert refused < 0.08 * outcomes["same"]


@seed(_SEED)
@settings(_settings, max_examples=_CASES // 2)
@given(_programs)
def test_any_rematerialized_program_matches_the_plain_loop(program):
    event(check_rematerialized(program))


_IMPURE = ("python", "numpy", "hook", "lazy penalty", "nested", "module", "own module", "retain")
_mostly_pure = st.builds(
    Instruction,
    _any([name for name in programs.OPERATIONS if name not in _IMPURE] * 5 + list(_IMPURE)),
    st.integers(0, 3),
    st.integers(0, 3),
    _any([name for name in programs.CAPTURES if name != "own"] + list(programs.COUNTED) * 2),
    _any(["always"] * 24 + list(programs.WHEN)),
)


def test_any_compiled_program_matches_the_plain_loop(compiled_graphs):
    """`CHECKPOINTING_INDUCTOR=1` runs real kernels, and `FUZZ_COMPILED` sets the cases."""
    cases = int(os.environ.get("FUZZ_COMPILED", "20"))

    @seed(_SEED)
    @settings(_settings, max_examples=cases, phases=[Phase.generate])  # Shrinking takes minutes.
    @given(_short, st.lists(_mostly_pure, min_size=1, max_size=3), st.integers(8, 14))
    def check_compiled(program, instructions, steps):
        options = program.options | {"compile": True}
        kernels._cache.clear()
        compiled_graphs.clear()
        outcome = check(program._replace(instructions=instructions, steps=steps, options=options))
        outcomes[outcome, "compiled" if compiled_graphs else "eager"] += 1

    outcomes = collections.Counter()
    check_compiled()
    print(outcomes)
    assert outcomes["same", "compiled"]
