"""Layers that Inductor has compiled are replayed inside a region, each call as one operation."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from checkpointing import rematerialize
from tests.oracle import assert_same
from tests.tape.stacks import WIDTH, assert_matches, run_stack

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def attention(h, weight):
    """It draws, saves slices of one buffer, and its backward reuses what it has saved."""
    q, k, v = (F.layer_norm(h, (WIDTH,)) @ weight.repeat(1, 3))[None, None].chunk(3, -1)
    return h + 0.1 * F.dropout(F.gelu(F.scaled_dot_product_attention(q, k, v)[0, 0] @ weight), 0.1)


def warm(layer):
    run_stack(layer, contextlib.nullcontext(), layers=2)
    return layer


@pytest.mark.parametrize("options", [{}, {"memory_budget": "25%"}], ids=str)
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_compiled_layers(backend, options):
    report = assert_matches(
        warm(torch.compile(attention, backend=backend)), share=0.3, options=options
    )
    assert sum(report.kept_bytes.values()) < 0.01 * report.saved_bytes


def test_layers_that_are_compiled_inside_the_region_and_have_dynamic_shapes():
    layer = torch.compile(lambda h, weight: h + 0.1 * torch.sin(h @ weight).exp(), dynamic=True)
    actual, _, report = run_stack(layer, rematerialize())
    assert_same(actual, run_stack(layer, contextlib.nullcontext())[0])
    assert report.held_bytes < 0.3 * report.saved_bytes


def test_a_compiled_layer_updates_its_buffers_once():
    norm, mean = nn.BatchNorm1d(WIDTH), torch.zeros(256, WIDTH)

    @torch.compile
    def inner(h, weight):
        mean.mul_(0.9).add_(h.detach().mean())
        return h + 0.1 * norm(h @ weight).sin()

    def observe(region):
        norm.reset_running_stats()
        mean.zero_()
        layer = lambda h, weight: inner(h, weight) + 0.01 * (h * mean.cos()).sin()
        values, _, report = run_stack(layer, region)
        assert report is None or report.recomputed > 48
        return values, mean.clone(), [buffer.clone() for buffer in norm.buffers()]

    assert_same(observe(rematerialize()), observe(contextlib.nullcontext()))


def test_a_region_inside_a_compiled_function():
    def layers(h, weight):
        for _ in range(48):
            h = block(h, weight)
        return h

    def block(h, weight):
        torch._dynamo.graph_break()
        return h + 0.1 * torch.sin(h @ weight).exp()

    def inside(h, weight):
        with rematerialize():
            return layers(h, weight)

    expected, plain, _ = run_stack(layers, contextlib.nullcontext(), layers=1)
    for function in (inside, rematerialize(layers)):
        compiled = warm(torch.compile(function))
        actual, peak, _ = run_stack(compiled, contextlib.nullcontext(), layers=1)
        assert_same(actual, expected)
        assert peak < 0.3 * plain


def test_a_model_that_is_one_graph_is_warned_of():
    def whole(h, weight):
        for _ in range(40):
            h = torch.sin(h @ weight)
        return h

    compiled = torch.compile(whole)
    for _ in range(2):
        with pytest.warns(UserWarning, match="Compile each layer"):
            _, peak, _ = run_stack(compiled, rematerialize(), layers=1)
    assert peak < 1.1 * run_stack(compiled, contextlib.nullcontext(), layers=1)[1]


def test_compiled_autograd():
    def gradient(region):
        torch.manual_seed(0)
        weight, h = torch.randn(64, 64, requires_grad=True), torch.randn(256, 64)
        with region:
            for _ in range(12):
                h = torch.sin(h @ weight / 8)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            h.sum().backward()
        return weight.grad

    expected = gradient(contextlib.nullcontext())
    assert_same(gradient(rematerialize()), expected)
