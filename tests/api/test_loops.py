"""The fronts: their arguments, `while_loop`, progress, and the modes without grad."""

import functools
import random

import pytest
import torch

import checkpointing
from checkpointing import CheckpointError, checkpoint, gradient_checkpointing, scan, while_loop
from tests.oracle import assert_same, grads, leaf, plain_while, rotation, seeded

WHILE_SCHEDULES = [{}, {"block_size": 0}, {"block_size": 3}, {"checkpoints": 3}]
WHILE_SCHEDULES += [{"memory_budget": "2MB"}, {"memory_budget": "1GB"}, {"offload": "disk"}]


def while_matches(scenario, **options):
    ours = functools.partial(while_loop, **options)
    assert_same(seeded(scenario, ours), seeded(scenario, plain_while))


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("options", WHILE_SCHEDULES, ids=str)
def test_condition_draws_random_numbers_and_runs_once(options):
    def scenario(loop):
        w, h, asked = rotation(), leaf(4), []

        def goes_on(s):
            asked.append(s[0])
            return s[0] + torch.rand(()) + random.random() < 40

        def body(s):
            noise = torch.rand(4) + random.random() if s[0] % 3 else 0
            return s[0] + 1, torch.sin(s[1] @ w + 0.1 * noise)

        out = loop(goes_on, body, (0, h))[1]
        return grads(out.sum(), w, h), asked, torch.rand(2), random.random()

    while_matches(scenario, **options)


@pytest.mark.parametrize("options", WHILE_SCHEDULES, ids=str)
@pytest.mark.parametrize(("end", "most"), [(0, None), (5, 0), (1, 9), (9, 1), (9, 6), (8, 8)])
def test_while_loop_ends_at_its_condition_or_max_steps(options, end, most):
    def scenario(loop):
        w, h = rotation(), leaf(4)
        body = lambda s: (s[0] + 1, torch.sin(s[1] @ w))
        count, out = loop(lambda s: s[0] < end, body, (0, h), max_steps=most)
        return count, out is h, grads(out.sum(), w, h)

    while_matches(scenario, **options)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_stored_without_grad(mode, tmp_path):
    w, xs, files = leaf(4), torch.randn(70, 4), []
    looking = lambda result: files.extend(tmp_path.rglob("*")) or result
    step = lambda h, x: looking((h + x, h * w))
    with mode():
        out, ys = scan(step, torch.zeros(4), xs, offload=tmp_path)
        assert_same(checkpoint(lambda w: looking(w.sin()), offload=tmp_path)(w), w.sin())
        assert while_loop(lambda n: n < 5, lambda n: n + 1, 0) == 5
    assert_same(out, xs.sum(0))
    assert ys.shape == (70, 4) and not ys.requires_grad and not files
    scan(step, torch.zeros(4), xs, offload=tmp_path)
    assert files


def test_progress_covers_both_passes(capsys):
    gradient_checkpointing(leaf(4), torch.sin, 37, progress=True).sum().backward()
    bars = capsys.readouterr().err
    assert "forward: 100%" in bars and "backward: 100%" in bars and "37/37" in bars


def test_hundred_thousand_steps():
    h = leaf(1)
    out = gradient_checkpointing(h, torch.neg, 100_001, block_size=300)
    out.backward()
    assert_same((out, h.grad), (-h, -torch.ones(1)))


def test_second_backward_names_retain_graph():
    out = gradient_checkpointing(leaf(4), torch.sin, 5)
    out.sum().backward()
    with pytest.raises(CheckpointError, match="retain_graph"):
        out.sum().backward()


def _ys(make):
    return scan(lambda step, _: (step + 1, make(step)), 0, length=9)


_loop = functools.partial(gradient_checkpointing, torch.ones(2), torch.sin, 4)
_scan = functools.partial(scan, lambda h, x: (h, x), 0)

BAD_INPUT = [
    ("body_fn", lambda: gradient_checkpointing(0, None, 3)),
    ("total_iterations", lambda: gradient_checkpointing(0, abs, True)),
    ("block_size", lambda: _loop(block_size=1.5)),
    ("checkpoint_last_iter", lambda: _loop(checkpoint_last_iter="no")),
    ("checkpoints", lambda: _loop(checkpoints=0)),
    ("checkpoints or memory_budget", lambda: _loop(checkpoints=2, memory_budget="1GB")),
    ("memory_budget", lambda: _loop(memory_budget="lots")),
    ("offload", lambda: _loop(offload="tape")),
    ("preserve", lambda: _loop(preserve=torch.Generator())),
    (r"preserve\[0\]", lambda: _loop(preserve=[3])),
    ("verify", lambda: _loop(verify="yes")),
    ("compile", lambda: _loop(compile="fast")),
    ("blocksize", lambda: _loop(blocksize=3)),
    ("step_fn", lambda: scan(3, 0, length=2)),
    ("step_fn must return a pair", lambda: scan(lambda h, x: h, 0, length=2)),
    ("length", lambda: _scan()),
    ("length", lambda: _scan(length=-1)),
    ("length", lambda: _scan(torch.ones(3), length=4)),
    ("dim", lambda: _scan(torch.ones(3), dim=1)),
    ("dim", lambda: _scan(torch.ones(3), dim=0.5)),
    (r"xs\[1\]", lambda: _scan([torch.ones(2), 2])),
    (r"y\['a'\] of step 5", lambda: _ys(lambda step: {"a": torch.ones(1 + (step == 5))})),
    ("y of step 4", lambda: _ys(lambda step: None if step == 4 else torch.ones(1))),
    ("y of step 0", lambda: _ys(lambda step: "text")),
    ("cond_fn", lambda: while_loop(True, abs, 0)),
    ("max_steps", lambda: while_loop(bool, abs, 0, max_steps=-1)),
    ("fn", lambda: checkpoint(3)),
    (r"Write checkpoint\(fn\)\(x\)", lambda: checkpoint(abs, leaf(2), use_reentrant=False)),
    ("use_reentrant .* Leave it out", lambda: checkpoint(abs, use_reentrant=False)),
    (r"return \(state, None\)", lambda: scan(lambda h, x: h + x, leaf(2), leaf(3, 2))),
    ("only the state", lambda: scan(lambda s, x: (s[0] + x, s[1]), [leaf(2, 2)] * 2, leaf(3, 2))),
    ("reverse must be True or False", lambda: _scan(torch.ones(3), reverse="no")),
    (r"pass iter\(xs\)", lambda: scan(lambda h, x: (h + x, h), leaf(2), [leaf(2)] * 3)),
    ("loss_fn", lambda: checkpointing.surrogate_loss(torch.sin, leaf(2))),
    ("weight", lambda: checkpointing.surrogate_loss(torch.sum, leaf(2), weight="1")),
    ("flat_state", lambda: checkpointing.GradientCheckpointBlock.apply([None], 2, abs)),
]


@pytest.mark.parametrize(("named", "call"), BAD_INPUT, ids=[named for named, _ in BAD_INPUT])
def test_bad_input_is_named(named, call):
    with pytest.raises((TypeError, ValueError), match=named):
        call()
