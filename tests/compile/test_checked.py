"""A kernel's first call is checked against PyTorch's own operators."""

import pytest
import torch

from checkpointing._compile import stepper
from checkpointing._compile.checked import CheckedKernel
from checkpointing._compile.specs import TensorSpec
from checkpointing._torch.compiler import functional_graph
from tests.conftest import as_one_launch
from tests.oracle import scan_matches

pytestmark = pytest.mark.usefixtures("no_fallback")


def checked(fn, kernel, *inputs):
    return CheckedKernel(kernel, functional_graph(fn, [TensorSpec.of(t) for t in inputs], {}))


@pytest.mark.parametrize("faulty", range(2))
def test_a_wrong_kernel_is_replaced(faulty, compiled_graphs, monkeypatch):
    def compile_graph(graph, *options):
        compiled_graphs.append(graph)
        scale = 1.001 if len(compiled_graphs) == faulty + 1 else 1
        wrong = lambda *inputs: [t * scale for t in graph.forward(*inputs)]
        return wrong, as_one_launch(graph)

    def scenario(scan):
        w, h = (torch.randn(4, requires_grad=True) for _ in range(2))
        out, _ = scan(lambda h, x: (h := h + 0.1 * (h * w + x).sin(), h), h, torch.randn(45, 4))
        return out, torch.autograd.grad(out.square().sum(), (w, h)), torch.rand(2)

    monkeypatch.setattr(stepper, "inductor_kernel", compile_graph)
    with pytest.warns(UserWarning, match="gave other results") as caught:
        scan_matches(scenario, compile=True, block_size=20)
    assert len(caught) == 1


def test_only_the_first_call_is_checked():
    calls, x = [], torch.randn(3)
    kernel = checked(lambda x: [x.sin()], lambda x: calls.append(x) or [x.sin()], x)
    kernel(x)
    calls.clear()
    kernel(x)
    assert len(calls) == 1


def test_a_small_result_is_checked_beside_a_large_one():
    x = torch.randn(9)
    kernel = checked(lambda x: [x * 1e9, x * 1e-9], lambda x: [x * 1e9, x * 2e-9], x)
    with pytest.warns(UserWarning, match="gave other results"):
        assert torch.equal(kernel(x)[1], x * 1e-9)


def centred_sum(x):
    return [(x - x.mean()).sum()]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_result_that_cancels_raises_no_alarm(dtype):
    x = torch.randn(999, dtype=dtype)
    other = lambda x: centred_sum(x.flip(0).roll(100))
    assert torch.equal(checked(centred_sum, other, x)(x)[0], other(x)[0])


def test_a_result_on_a_threshold_raises_no_alarm():
    x = torch.ones(50)
    kernel = checked(lambda x: [(x > 1).double()], lambda x: [(x >= 1).double()], x)
    assert kernel(x)[0].all()


def test_a_wrong_index_is_found_and_a_tie_is_not():
    x = torch.tensor([0.0, 5, 2, 5])
    assert checked(lambda x: [x.argmax()], lambda x: [torch.tensor(3)], x)(x)[0] == 3
    with pytest.warns(UserWarning, match="gave other results"):
        assert checked(lambda x: [x.argmin()], lambda x: [torch.tensor(2)], x)(x)[0] == 0


@pytest.mark.parametrize("values", [[], [torch.nan, torch.inf, -torch.inf, 1]], ids=str)
def test_empty_and_infinite_results_raise_no_alarm(values):
    x = torch.tensor(values)
    result = 2 * x
    assert checked(lambda x: [x + x], lambda x: [result], x)(x)[0] is result
