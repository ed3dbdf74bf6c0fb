"""A call that the recorder cannot see into is one operation, if its maker says that it is pure."""

import contextlib
import functools
import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from checkpointing import CheckpointError, checkpoint, rematerialize, scan
from tests.oracle import assert_same, leaf, rotation

from .stacks import LAYERS, WIDTH, assert_matches, run_stack

pytestmark = pytest.mark.host

CALLS = []
OWN_GENERATOR = torch.Generator()


def operator(name, kernel, *, has_fake=True):
    """Its gradient is that of a sine, and needs its input and its result."""

    def counted(h: torch.Tensor) -> torch.Tensor:
        CALLS.append(name)
        return kernel(h)

    op = torch.library.custom_op(f"calls::{name}", counted, mutates_args=())
    if has_fake:
        op.register_fake(torch.empty_like)
    op.register_autograd(
        lambda ctx, grad: grad * ctx.saved_tensors[0].cos() + 0.01 * grad * ctx.saved_tensors[1],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0], output),
    )
    return op


pure = operator("pure", torch.sin)
drawing = operator("drawing", lambda h: h.sin() * torch.rand_like(h))
undeclared = operator("undeclared", torch.sin, has_fake=False)
effectful = operator("effectful", torch.sin)
effectful.register_effect(torch._library.effects.EffectType.ORDERED)
indirect = operator("indirect", effectful)
seeded = operator("seeded", lambda h: h * torch.rand(WIDTH, generator=OWN_GENERATOR))
counting = operator("counting", lambda h: h.sin() + len(CALLS))


@torch.library.custom_op("calls::tally", mutates_args=["total"])
def tally(h: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    return total.add_(h.mean(0)).cos()


@torch.library.custom_op("calls::with_seed", mutates_args=())
def with_seed(h: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its second result stands for one that is left uninitialised."""
    CALLS.append(None)
    return h.sin(), torch.full((2,), float(len(CALLS)))


tally.register_fake(lambda h, total: torch.empty_like(total))
with_seed.register_fake(lambda h: (torch.empty_like(h), h.new_empty(2)))
with_seed.register_autograd(
    lambda ctx, grad, _: grad * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output),
)


def layer_with(op):
    return lambda h, weight: h + 0.1 * op(h @ weight)


@pytest.mark.parametrize("options", [{}, {"memory_budget": "25%"}], ids=str)
@pytest.mark.parametrize("op", [pure, drawing, lambda h: with_seed(h)[0]], ids=range(3))
def test_an_operator_without_effects_is_replayed(op, options):
    assert_matches(layer_with(op), share=0.3, options=options)


@pytest.mark.parametrize("op", [undeclared, effectful, indirect, seeded], ids=lambda op: op._name)
def test_any_other_operator_runs_once(op):
    def observe(region):
        CALLS.clear()
        OWN_GENERATOR.manual_seed(0)
        values, _, report = run_stack(layer_with(op), region)
        assert report is None or any("custom operators" in why for why in report.kept_bytes)
        return values, CALLS.count(op._name)

    assert_same(observe(rematerialize()), observe(contextlib.nullcontext()))


def test_an_operator_that_is_not_as_it_declares_is_refused_and_can_be_kept():
    with pytest.raises(CheckpointError, match="keep="):
        run_stack(layer_with(counting), rematerialize())
    CALLS.clear()
    run_stack(layer_with(counting), rematerialize(keep=counting))
    assert len(CALLS) == LAYERS


@pytest.mark.parametrize("module", [random, np.random], ids=["python", "numpy"])
def test_an_operator_may_draw_from_the_global_generators_of_python_and_numpy(module):
    op = operator(f"noisy_{module is random}", lambda h: h.sin() * module.random())

    def observe(region):
        module.seed(0)
        return run_stack(layer_with(op), region)[0], module.random()

    assert_same(observe(region := rematerialize()), observe(contextlib.nullcontext()))
    assert run_stack(layer_with(op), region)[2].recomputed > LAYERS


def test_half_precision_does_not_hide_the_noise_of_an_operators_own_generator():
    own = np.random.default_rng(0)
    op = operator("dithering", lambda h: h + torch.tensor(own.random(h.shape) / 50).to(h.dtype))
    with pytest.raises(CheckpointError, match=r"torch\.ops\.calls\.dithering"):
        layer = lambda h, weight: h + 0.1 * op(h @ weight.bfloat16())
        run_stack(layer, rematerialize(), wrap=torch.Tensor.bfloat16)


@pytest.mark.parametrize("has_rule", [False, True])
def test_autocast_reaches_an_operators_kernel_in_both_passes(has_rule):
    op = operator(f"product_{has_rule}", lambda h: (h @ h[:WIDTH] / 8).sin().float())
    if has_rule:
        op.register_autocast("cpu", torch.float32)

    def layer(h, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return h + 0.1 * op((h @ weight).float())

    assert_matches(layer, share=0.4)


def test_a_declared_write_happens_once():
    def observe(region):
        total = torch.zeros(WIDTH)
        layer = lambda h, weight: h + 0.1 * torch.sin(h @ weight * tally(h.detach(), total))
        return run_stack(layer, region)[0], total

    assert_same(observe(rematerialize()), observe(contextlib.nullcontext()))


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.slope = torch.from_numpy(np.cos(h.detach().numpy()))
        return torch.from_numpy(np.sin(h.detach().numpy()))

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


def opaque(h, weight):
    return h + 0.1 * F.dropout(ThroughNumpy.apply(h @ weight), 0.1)


def few_steps(h, weight, **options):
    return scan(lambda h, _: (opaque(h, weight), None), h, range(4), **options)[0]


@pytest.mark.parametrize(
    "layer",
    [
        checkpoint(opaque),
        lambda h, weight: checkpoint(opaque)(h, weight).mul_(1.01),
        lambda h, weight: checkpoint(lambda h: {"h": opaque(h, weight).T})(h)["h"].T,
        pytest.param(functools.partial(few_steps, block_size=2), marks=pytest.mark.slow),
        pytest.param(functools.partial(few_steps, checkpoints=2), marks=pytest.mark.slow),
    ],
    ids=["checkpoint", "updated result", "captured", "scan", "binomial"],
)
def test_the_states_of_checkpoints_and_loops_are_dropped(layer):
    assert_matches(layer, share=0.65, layers=100)


def test_a_checkpointed_module_updates_its_buffers_once():
    def observe(region):
        norm = nn.BatchNorm1d(WIDTH)
        inner = checkpoint(lambda h, weight: h + 0.1 * norm(h @ weight).sin())
        values, _, report = run_stack(inner, region)
        assert report is None or report.recomputed > LAYERS
        return values, norm.state_dict()

    assert_same(observe(rematerialize()), observe(contextlib.nullcontext()))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_checkpoint_in_a_region_has_a_second_backward(create_graph):
    def observe(region):
        torch.manual_seed(0)
        weight, h = rotation(WIDTH), leaf(256, WIDTH)
        with region:
            for _ in range(30):
                h = checkpoint(lambda h: h + 0.1 * torch.sin(h @ weight))(h)
        loss = h.square().sum()
        (first,) = torch.autograd.grad(loss, weight, retain_graph=True, create_graph=create_graph)
        return first.detach(), torch.autograd.grad(loss + first.square().sum(), weight)

    assert_same(observe(rematerialize()), observe(contextlib.nullcontext()))


def test_a_graph_of_loops_without_a_backward_is_freed():
    weight, h = rotation(WIDTH), leaf(256, WIDTH)
    with rematerialize() as report:
        for _ in range(30):
            h = few_steps(h, weight, block_size=2)
    weight, h = weakref.ref(weight), None
    gc.collect()
    assert weight() is None and report._usage.counts.saved == 0


def experts(h, weight):
    """The last rows belong to no group, and the order is restored as Transformers does it."""
    order, offsets = h[:, 0].argsort(), torch.tensor([100, 100, 250], dtype=torch.int32)
    is_left = torch.arange(len(h))[:, None] >= 250
    rows, weights = h[order].masked_fill(is_left, 0), weight.expand(3, -1, -1).contiguous()
    rows = F.grouped_mm(rows.float(), weights.float(), offs=offsets)
    rows = rows.masked_fill(is_left, 0).sin().to(h.dtype)
    return h + 0.1 * torch.empty_like(rows).index_copy_(0, order, rows).cos()


def test_a_grouped_product_and_the_undoing_of_its_sort_are_replayed():
    assert_matches(experts, share=0.3)


def test_an_empty_buffer_with_a_repeated_index_is_kept():
    def layer(h, weight):
        index = torch.arange(len(h)).clamp(max=len(h) - 2)
        buffer = torch.empty_like(h)
        buffer[index] = h @ weight
        return h + 0.1 * F.pad(buffer[:-2].sin(), (0, 0, 0, 2))

    assert any("foreign" in why for why in assert_matches(layer).kept_bytes)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_weight_that_a_checkpoint_can_reach_and_does_not_use_may_be_updated(requires_grad):
    def gradient(region):
        torch.manual_seed(0)
        layer, start = nn.Linear(128, 128), leaf(256, 128)
        layer.unused, h = nn.Parameter(torch.ones(128, 128), requires_grad), start
        with region:
            for _ in range(30):
                h = h + checkpoint(layer)(h).sin()
        layer.unused.detach().add_(1)
        return torch.autograd.grad(h.sum(), start)

    assert_same(gradient(rematerialize()), gradient(contextlib.nullcontext()))
