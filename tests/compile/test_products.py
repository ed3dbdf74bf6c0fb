"""Products that avoid MKL's generic kernels. Any CPU with oneDNN can run them."""

import itertools

import pytest
import torch
from torch import nn

from checkpointing._compile import rules
from checkpointing._compile.specs import TensorSpec, aten
from checkpointing._torch.compiler import functional_graph
from tests.oracle import scan_matches

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def generic_mkl(monkeypatch):
    monkeypatch.setattr(rules, "mkl_is_generic", lambda: True)


def layouts(rows, columns):
    draw = lambda *shape: torch.randn(shape, dtype=torch.float32)
    yield draw(rows, columns)
    yield draw(columns, rows).t()
    yield draw(rows + 1, 2 * columns)[1:, ::2]
    yield draw(columns).expand(rows, columns)


@pytest.mark.parametrize(("rows", "inner", "columns"), [(64, 256, 257), (40, 50, 10)])
def test_rerouted_products_take_any_strides(rows, inner, columns):
    bias = torch.randn(2 * columns, dtype=torch.float32)[::2]
    both = lambda bias, left, right: [left @ right, torch.addmm(bias, left, right)]
    for left, right in itertools.product(layouts(rows, inner), layouts(inner, columns)):
        inputs = bias, left, right
        graph = rules.refine(functional_graph(both, [TensorSpec.of(t) for t in inputs], False, {}))
        assert {aten.mm.default, aten.addmm.default}.isdisjoint(n.target for n in graph.graph.nodes)
        for result, expected in zip(graph(*inputs), both(*(t.double() for t in inputs))):
            assert result.is_contiguous()
            torch.testing.assert_close(result.double(), expected, rtol=0, atol=2e-4)


def test_scaled_products_and_whole_addends_stay():
    def fn(x, bias):
        return [torch.addmm(bias, x, x, alpha=2), torch.addmm(x, x, x)]

    inputs = [torch.empty(shape, dtype=torch.float32) for shape in ((256, 256), (256,))]
    graph = rules.refine(functional_graph(fn, [TensorSpec.of(t) for t in inputs], False, {}))
    assert len(graph.graph.find_nodes(op="call_function", target=aten.addmm.default)) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("no_fallback")
def test_a_loop_with_large_and_narrow_products():
    def scenario(scan):
        cell, head = nn.Linear(256, 256).float(), nn.Linear(256, 10).float()
        xs = torch.randn(12, 64, 256, dtype=torch.float32)
        step = lambda h, x: (h := h + 0.3 * cell(h + x).sin(), head(h).square().mean())
        _, ys = scan(step, torch.zeros_like(xs[0]), xs)
        return torch.autograd.grad(ys.mean(), [*cell.parameters(), *head.parameters()])

    scan_matches(scenario, 1e-4, compile=True, checkpoints=3)
