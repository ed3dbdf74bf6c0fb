"""Python counters and index tensors compile, and a branch on one is never frozen."""

import functools
import math

import numpy as np
import pytest
import torch
from torch.distributions import Normal

import checkpointing
from tests.oracle import assert_same, grads, leaf, matches, plain_while, rotation, seeded

pytestmark = pytest.mark.usefixtures("compiled_graphs")

STEPS = 21


def written(h, t, table):
    h = h.clone()
    h[t % 4] += table[t, 0]
    h[(t + 1) % 4] = t / 9
    return h


# Each is given the state, the counter, and a table with a row for each step and some more.
INDEXING = {
    "row": lambda h, t, table: h + table[t],
    "from the end": lambda h, t, table: h + table[-1 - t],
    "column": lambda h, t, table: h + table.T[:, t],
    "after an ellipsis": lambda h, t, table: h + table.T[None][..., t][0],
    "two counters": lambda h, t, table: h * table[t, t % 4],
    "arithmetic": lambda h, t, table: h * (1 - 0.5 ** (t + 1)) + table[t // 2] / (t + 1),
}
PYTHON_ONLY = {
    "window": lambda h, t, table: h + table[t : t + 3].sum(0),
    "written": written,
    "math": lambda h, t, table: h * math.sqrt(1 - 0.9 ** (t + 1)) + math.sin(t),
    "numpy": lambda h, t, table: h + np.cos(0.1 * t),
    "factories": lambda h, t, table: h + torch.full((4,), 0.1 * t) + torch.tensor(t),
    "list of counters": lambda h, t, table: (
        h + torch.tensor([[math.sin(t), 1], [t, 0.5]]).flatten()
    ),
    "keyword": lambda h, t, table: h + torch.full((4,), fill_value=t),
    "scale of a distribution": lambda h, t, table: Normal(h, 0.9**t).rsample(),
    "alpha": lambda h, t, table: h.add(table[0], alpha=1 / (t + 1)),
    "comparison with a tensor": lambda h, t, table: h * (torch.arange(4) * 5 < t),
    "clamp": lambda h, t, table: h.clamp(-0.5, 0.1 * t),
    "branch that never turns": lambda h, t, table: h + 1 if t < 1000 else h,
    "isinstance": lambda h, t, table: h + isinstance(t, int) + torch.is_tensor(t),
}


def catches_a_late_error(h, t, table):
    try:
        return h + 1 / (15 - t)
    except ZeroDivisionError:
        return h


def writes_back_one_of_two(h, t, table):
    rows = table.clone()
    rows[t + 1] += rows[t].mul_(0.5)
    return h + rows.sum(0)


def writes_to_one_of_two_equal_rows(h, t, table):
    rows = table.clone()
    one, other = rows[t % 2], rows[t % 3]
    one += 1
    rows[t % 2] = one + other
    return h + rows.sum(0)


FROZEN_IF_TRACED = {
    "caught error": catches_a_late_error,
    "lost write": writes_back_one_of_two,
    "missed write": writes_to_one_of_two_equal_rows,
    "small integers": lambda h, t, table: h + (torch.tensor([200], dtype=torch.uint8) < 20 * t),
    "late branch": lambda h, t, table: h + table[0] if t > 15 else h,
    "last step only": lambda h, t, table: h + table[0] if t == STEPS - 1 else h,
    "truth": lambda h, t, table: h + table[0] if (t + 1) % 16 else h,
    "min": lambda h, t, table: h + table[min(t, 15)],
    "int": lambda h, t, table: h + int(t / 15),
    "float": lambda h, t, table: h + float(t),
    "list": lambda h, t, table: h + [0.1 * i for i in range(STEPS)][t],
    "dict": lambda h, t, table: h + {17: 1.0}.get(t, 0.0),
    "growing slice": lambda h, t, table: h + table[: t + 1].mean(0),
    "slice cut short": lambda h, t, table: h + table[t : t + 9].mean(0),
    "roll": lambda h, t, table: h.roll(t // 15),
    "text": lambda h, t, table: h + len(f"{t}"),
    "type": lambda h, t, table: h + (type(t) is int),
    "exponent turns negative": lambda h, t, table: h * (1 if t < 9 else 2 ** (10 - t)),
}


def counted(use, loop, start=0):
    w, h, table = rotation(), leaf(4), leaf(STEPS + 3, 4)
    body = lambda s: (s[0] + 1, s[1] @ w + 0.1 * use(s[1], s[0], table).sin())
    count, out = loop((start, h), body, STEPS)
    return count, type(count) is int, grads(out.square().sum(), w, h, table)


@pytest.mark.parametrize("name", INDEXING | PYTHON_ONLY)
def test_python_counter_compiles(name, no_fallback):
    matches(functools.partial(counted, (INDEXING | PYTHON_ONLY)[name]), compile=True, block_size=8)


@pytest.mark.parametrize("name", INDEXING)
def test_tensor_counter_compiles(name, no_fallback):
    matches(functools.partial(counted, INDEXING[name], start=torch.tensor(0)), compile=True)


@pytest.mark.parametrize("name", FROZEN_IF_TRACED)
@pytest.mark.eager
def test_other_uses_of_a_counter_run_eagerly(name):
    with pytest.warns(UserWarning, match="counter"):
        matches(functools.partial(counted, FROZEN_IF_TRACED[name]), compile=True)


def test_counter_under_every_schedule(schedule, no_fallback):
    matches(functools.partial(counted, INDEXING["arithmetic"]), compile=True, **schedule)


def test_other_starts_reuse_the_kernels(compiled_graphs, no_fallback):
    use = lambda h, t, table: h + table[t % STEPS] / (t + 1)
    matches(functools.partial(counted, use), compile=True)
    count = len(compiled_graphs)
    matches(functools.partial(counted, use, start=100), compile=True)
    assert len(compiled_graphs) == count


def test_float_clock_adds_up_as_python_does(no_fallback):
    def scenario(loop):
        w, h = rotation(), leaf(4)
        body = lambda s: {"t": s["t"] + 0.1, "h": s["h"] @ w + 0.1 * (s["h"] * s["t"]).sin()}
        out = loop({"t": 0.0, "h": h}, body, STEPS)
        return out["t"].as_integer_ratio(), grads(out["h"].sum(), w, h)

    matches(scenario, compile=True, block_size=8)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [range(2, 40, 2), [0.5 * i for i in range(19)]], ids=type)
def test_scan_over_numbers(steps, reverse, no_fallback):
    w, h = rotation(), leaf(4)
    step = lambda h, t: (h := h @ w + 0.1 * (h * t).sin(), h)
    results = []
    for options in ({"block_size": 0}, {"compile": True, "block_size": 8}):
        _, ys = checkpointing.scan(step, h, steps, reverse=reverse, **options)
        results.append((ys, torch.autograd.grad(ys.square().sum(), (w, h))))
    assert_same(*results)


def test_while_loop_over_a_python_counter(no_fallback):
    def scenario(while_loop):
        w, h, table = rotation(), leaf(4), leaf(STEPS, 4)
        body = lambda s: (s[0] + 1, s[1] @ w + table[s[0]].sin())
        count, out = while_loop(lambda s: s[0] < STEPS, body, (0, h))
        return count, grads(out.square().sum(), w, h, table)

    ours = functools.partial(checkpointing.while_loop, compile=True)
    assert_same(seeded(scenario, ours), seeded(scenario, plain_while))


def test_counter_past_the_end_raises():
    with pytest.raises(IndexError, match="index 24 is out of"):
        counted(
            INDEXING["row"],
            functools.partial(checkpointing.gradient_checkpointing, compile=True),
            start=9,
        )


@pytest.mark.eager
def test_write_through_an_indexed_view_is_not_lost():
    def through_a_view(h, t, table):
        h = torch.stack([h, h + 1])
        h[t % 2].mul_(2)
        return h[0] * h[1]

    with pytest.warns(UserWarning, match="indexed by a counter"):
        matches(functools.partial(counted, through_a_view), compile=True)


@pytest.mark.eager
def test_every_guard_that_fails_is_named():
    def use(h, t, table):
        h = h + (t > 15)
        return h + [0.0, 1.0][t % 2]

    with pytest.warns(UserWarning, match="(?s)comparison.*index of a list"):
        matches(functools.partial(counted, use), compile=True)


@pytest.mark.eager
def test_the_shape_of_an_attribute_is_not_frozen():
    def scenario(loop):
        def body(h):
            owner.mask = torch.ones(len(owner.mask) + 1)
            return h * w + owner.mask.sum()

        owner, w = torch.nn.Module(), leaf(1)
        owner.mask = torch.ones(1)
        return loop(torch.zeros(1), body, STEPS), owner.mask

    with pytest.warns(UserWarning, match="mask"):
        matches(scenario, compile=True)


@pytest.mark.eager
@pytest.mark.parametrize("period", [2, 3, 4])
def test_a_side_effect_on_a_branch_happens_once(period, capsys):
    def scenario(loop):
        def noise():
            print(end="!")
            return np.random.randn()

        body = lambda s: (s[0] + 1, s[1] + noise() if s[0] % period == period - 1 else s[1])
        return loop((0, leaf(2)), body, STEPS), np.random.rand(), len(capsys.readouterr().out)

    with pytest.warns(UserWarning, match="compile=True"):
        matches(scenario, compile=True)
