"""With `compile=True`, traced steps give what the plain loop gives."""

import collections
import dataclasses
import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import checkpointing
from checkpointing._compile import kernels, runner
from checkpointing._compile.graph_break import GraphBreak
from tests.compile.scenarios import compiled_matches, through
from tests.oracle import (
    assert_same,
    grads,
    leaf,
    matches,
    plain_loop,
    plain_while,
    rotation,
    scan_matches,
    seeded,
)

pytestmark = pytest.mark.usefixtures("compiled_graphs", "no_fallback")

compiled = functools.partial(checkpointing.gradient_checkpointing, compile=True)


def noisy(loop, steps=30):
    w, h = rotation(), leaf(2, 4)
    body = lambda h: h + torch.dropout(torch.sin(h @ w + torch.randn(4)), 0.3, True)
    return grads(loop(h, body, steps).square().sum(), w, h), torch.rand(2)


@pytest.mark.parametrize(
    "options",
    [
        {"block_size": 11},
        {"block_size": 11, "checkpoint_last_iter": False},
        {"checkpoints": 3},
        {"memory_budget": "100kB"},
        {"memory_budget": "1GB"},
        {"block_size": 5, "offload": "disk"},
    ],
    ids=str,
)
def test_every_schedule_draws_what_eager_draws(options, compiled_graphs):
    matches(noisy, compile=True, **options)
    assert compiled_graphs


def test_every_length():
    for steps in range(14):
        matches(functools.partial(noisy, steps=steps), compile=True, block_size=12)


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_of_modules_with_buffers(reverse):
    def scenario(scan):
        cell, norm, xs = nn.GRUCell(3, 4), nn.BatchNorm1d(4), leaf(15, 5, 3)
        step = lambda h, x: (h := norm(cell(x, h)), h[0])
        h, ys = scan(step, torch.zeros(5, 4), xs, reverse=reverse)
        loss = (ys * torch.randn_like(ys)).sum() + h[1].sum()
        return ys, grads(loss, xs, *cell.parameters(), *norm.parameters()), list(norm.buffers())

    scan_matches(scenario, compile=True, block_size=7)


def test_nested_inputs_along_another_dim():
    xs = {"value": leaf(2, 20), "keep": torch.rand(2, 20) > 0.3}

    def step(total, x):
        total = total + x["value"] * x["keep"]
        return total, {"total": total, "kept": x["keep"].sum(0, keepdim=True), "none": None}

    _, ys = checkpointing.scan(step, torch.zeros(2), xs, dim=1, compile=True, block_size=15)
    expected = (xs["value"] * xs["keep"]).cumsum(1)
    assert_same(ys, {"total": expected, "kept": xs["keep"].sum(0, keepdim=True), "none": None})
    slope = lambda y: torch.autograd.grad(y.square().sum(), xs["value"])
    assert_same(slope(ys["total"]), slope(expected))


def test_body_takes_its_own_gradient():
    def scenario(loop):
        data, rate, start = leaf(6, 4), torch.tensor(0.1, requires_grad=True), leaf(4)

        def body(w):
            (g,) = torch.autograd.grad(torch.sin(data @ w).square().mean(), w, create_graph=True)
            return w - rate * g

        return grads(loop(start, body, 14).square().sum(), data, rate, start)

    matches(scenario, compile=True, block_size=20)


def test_ignored_branch_keeps_no_gradient_and_makes_no_nan():
    def scenario(loop):
        used, ignored, h = rotation(), leaf(4), leaf(4)
        body = lambda s: (torch.sin(s[0] @ used), (0 * s[0] * ignored).sqrt())
        return grads(loop((h, torch.zeros(4)), body, 14)[0].sum(), used, ignored, h)

    matches(scenario, compile=True, block_size=20)


def test_state_that_swaps_rides_and_is_updated_in_place():
    @dataclasses.dataclass
    class State:
        now: torch.Tensor
        before: torch.Tensor
        weight: torch.Tensor
        clock: torch.Tensor
        mode: str = "a"

    def body(s):
        s.clock += 1
        return State(torch.sin(s.before @ s.weight + s.clock), s.now, s.weight, s.clock)

    def scenario(loop):
        a, b, w, clock = leaf(4), leaf(4), rotation(), torch.zeros(())
        out = loop(State(a, b, w, clock), body, 21)
        return grads(out.now.sum(), a, b, w), clock, out.clock is clock, out.weight is w

    matches(scenario, compile=True, block_size=12)


def test_transposed_state_draws_the_same_mask():
    def scenario(loop):
        w, h = leaf(3, 1), leaf(5, 3)
        body = lambda h: h + torch.dropout(torch.sin(h * w), 0.5, True)
        return grads(loop(h.t(), body, 14).square().sum(), w, h)

    matches(scenario, compile=True, block_size=20)


def test_captured_non_leaf_and_hooked_weight():
    def scenario(loop):
        w, h, seen = rotation(), leaf(4), []
        context = w.tanh().sum(0)
        w.register_hook(lambda g: seen.append(g.clone()))
        return grads(loop(h, lambda h: torch.sin(h @ w + context), 14).sum(), w, h), seen

    matches(scenario, compile=True, block_size=20)


@pytest.mark.parametrize("used", [0, 1])
def test_surrogate_loss_counts_only_where_backward_passes(used):
    def scenario(loop):
        w, head, a, b = rotation(), leaf(4), leaf(4), leaf(4)
        penalty = lambda h: (h @ head).square()
        watched = lambda h: checkpointing.surrogate_loss(penalty, h, weight=0.3)
        body = lambda s: (torch.sin(watched(s[0]) @ w), torch.sin(s[1] @ w))
        return grads(loop((a, b), body, 14)[used].sum(), w, head, a, b)

    matches(scenario, compile=True, block_size=20)


def test_second_derivative():
    def scenario(loop):
        w, h = rotation(), leaf(4)
        out = loop(h, lambda h: torch.sin(h @ w + torch.rand(4)), 12)
        (g,) = torch.autograd.grad(out.sum(), w, create_graph=True)
        return grads(g.square().sum(), w, h)

    matches(scenario, compile=True, block_size=5)


def test_while_loop_with_a_random_condition():
    def scenario(while_loop):
        w, h = rotation(), leaf(4)
        body = lambda s: (s[0] + torch.rand(()), torch.sin(s[1] @ w))
        clock, out = while_loop(lambda s: s[0] + torch.rand(()) < 12, body, (torch.zeros(()), h))
        return clock, grads(out.sum(), w, h), torch.rand(2)

    ours = functools.partial(checkpointing.while_loop, compile=True)
    assert_same(seeded(scenario, ours), seeded(scenario, plain_while))


def test_own_generator_and_a_captured_counter():
    def scenario(loop):
        w, h, generator, count = rotation(), leaf(4), torch.Generator(), torch.zeros(())
        body = lambda h: torch.sin(h @ w + torch.rand(4, generator=generator) + count.add_(1))
        return grads(loop(h, body, 14).sum(), w, h), count, torch.rand(2, generator=generator)

    matches(scenario, compile=True, block_size=6)


def test_autocast():
    def scenario(loop):
        cell = nn.Linear(8, 8).float()
        with torch.autocast("cpu", torch.bfloat16):
            out = loop(torch.ones(2, 8).float(), lambda h: h + 0.1 * cell(h), 13)
        return grads(out.sum(), cell.bias)

    matches(scenario, tolerance=3e-2, compile=True, block_size=20)


def test_compiles_once_for_new_closures_weights_and_lengths(compiled_graphs):
    w, encoder = rotation(), leaf(4)

    def iteration(loop, steps):
        context = encoder.exp()
        out = loop(torch.ones(4), lambda h: torch.sin(h @ w + context), steps)
        return torch.autograd.grad(out.sum(), [w, encoder])

    iteration(compiled, 30)
    count = len(compiled_graphs)
    for steps in (30, 41, 17):
        with torch.no_grad():
            w.mul_(0.99)
        assert_same(iteration(compiled, steps), iteration(plain_loop, steps))
    assert len(compiled_graphs) == count > 0


def test_changed_constant_or_mode_is_never_stale():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: g * settings["slope"])

    def scenario(loop):
        cell, h, results = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)), leaf(4), []
        body = lambda h: h + torch.tensor(settings["scale"]) * Reverse.apply(cell(h)).sin()
        for scale, slope, training in [(1.0, 1, True), (0.5, 1, True), (0.5, 2, True), (0.5, 2, 0)]:
            settings.update(scale=scale, slope=slope)
            cell.train(bool(training))
            results.append(torch.autograd.grad(loop(h, body, 6).sum(), h))
        return results

    settings = {}
    matches(scenario, compile=True, block_size=20)


def test_cache_is_bounded_and_keeps_no_tensor(monkeypatch):
    monkeypatch.setattr(kernels, "_MOST_PROGRAMS", 2)
    held = []
    for size in (2, 3, 4):
        w, mask = rotation(size), torch.rand(size)
        compiled(leaf(size), lambda h: torch.sin(h @ w * mask), 6).sum().backward()
        held += [weakref.ref(w.untyped_storage()), weakref.ref(mask.untyped_storage())]
    w = mask = None
    gc.collect()
    assert len(kernels._cache) == 2
    assert not [ref for ref in held if ref() is not None]


def test_named_tuple_as_y(compiled_graphs):
    Pair = collections.namedtuple("Pair", "before after")
    xs = leaf(14, 3)
    step = lambda total, x: (total + x, Pair(total, total + x))
    _, ys = checkpointing.scan(step, torch.zeros(3), xs, compile=True)
    assert_same(ys.after, xs.cumsum(0))
    assert compiled_graphs


@pytest.mark.eager
def test_a_step_with_many_weights_has_one_trace(monkeypatch):
    traces = set()

    def note(program, *_):
        traces.add(repr(program))
        raise GraphBreak("is only being traced")

    monkeypatch.setattr(runner, "kernels_for", note)
    cell, head, xs = nn.LSTMCell(4, 4), nn.Linear(4, 4), torch.randn(5, 2, 4)
    step = lambda s, x: (s := cell(x, s), nn.functional.mse_loss(head(s[0]), x))
    for _ in range(30):  # the order of a set of nodes changes with their addresses
        with pytest.warns(UserWarning, match="only being traced"):
            checkpointing.scan(step, (xs[0], xs[1]), xs, compile=True)
    assert len(traces) == 1


def test_inside_torchs_checkpoint():
    def scenario(scan):
        w, h, xs = rotation(), leaf(3, 4), torch.randn(14, 3, 4)

        def region(h):
            return scan(lambda h, x: (h @ w + x * h.sin() / 9, x), h, xs)[0].sin().cos()

        return grads(checkpoint(region, h, use_reentrant=False).sum(), w, h)

    compiled_matches(scenario)


TRANSFORMS = {
    "vmap": lambda h, x: torch.vmap(torch.outer)(h, x).sum(1),
    "vmap of grad": lambda h, x: torch.vmap(torch.func.grad(lambda r, s: (r @ s).sin()))(h, x),
    "jacrev": lambda h, x: h @ torch.func.jacrev(lambda r: (r * r.roll(1)).sin())(h[0] + x[0]),
    "random vmap": lambda h, x: torch.vmap(nn.Dropout(), randomness="different")(h + x),
    "solve_ex": lambda h, x: torch.linalg.solve_ex(x @ x.T + torch.eye(3), h)[0],
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_and_solvers(name):
    compiled_matches(functools.partial(through, TRANSFORMS[name]))


def test_a_small_captured_tensor_may_be_updated_before_backward():
    def scenario(scan):
        w, mean, total = leaf(4), torch.zeros(4), 0
        step = lambda h, x: (h := h + 0.1 * (h * w - mean + x).sin(), h)
        for _ in range(2):
            out, _ = scan(step, torch.ones(4), torch.randn(14, 4))
            mean.lerp_(out.detach(), 0.1)
            total = total + out.sum()
        return grads(total, w), mean

    compiled_matches(scenario)


LAYERS = {
    "linear": lambda: nn.Linear(4, 4),
    "norm": lambda: nn.BatchNorm1d(4),
    "layer norm": lambda: nn.LayerNorm(4),
    "convolution": lambda: nn.Conv1d(3, 3, 3, padding=1),
    "gated": lambda: nn.GRUCell(4, 4),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0),
    "slices": lambda: lambda h: torch.cat([h[:, 1:], h[:, :1].exp()], 1).roll(1, 0) * h[0].sum(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_batched_cotangents(name):
    def scenario(scan):
        layer, w, h, xs = LAYERS[name](), rotation(), leaf(3, 4), leaf(14, 3, 4)
        out, ys = scan(lambda h, x: (h := h @ w + 0.1 * layer(h + x).sin(), h.sum()), h, xs)
        cotangents = torch.randn(5, 3, 4), torch.randn(5, 14)
        return torch.autograd.grad((out, ys), (w, h, xs), cotangents, is_grads_batched=True)

    compiled_matches(scenario)
