"""The private calls that tracing and compiling rest on."""

import pytest
import torch
from torch import nn

from checkpointing._compile.specs import TensorSpec, aten
from checkpointing._torch.compiler import (
    batch_norm_that_declares_its_updates,
    functional_graph,
    inductor_kernel,
    worth_saving,
)
from checkpointing._torch.dispatch import DispatchMode
from checkpointing._torch.modes import without_saved_tensor_hooks
from checkpointing._torch.objects import (
    alias,
    copy_all,
    global_module_hooks,
    without_autocast,
)
from tests.oracle import assert_same


def test_dispatch_mode_sees_operators_unless_paused():
    class Tracing(DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    seen, x = [], torch.ones(2)
    with Tracing() as mode:
        x.sin()
        with mode.paused():
            x.cos()
    assert seen == [aten.sin.default]


def test_global_module_hooks():
    hook = lambda *_: None
    with nn.modules.module.register_module_forward_hook(hook):
        assert hook in global_module_hooks()
    assert hook not in global_module_hooks()


def test_without_autocast():
    x = torch.ones(2, 2, dtype=torch.float32)
    with torch.autocast("cpu"), without_autocast():
        assert (x @ x).dtype == torch.float32


def test_alias_keeps_the_strides_and_may_be_updated():
    leaf = torch.ones(3, 4)[:, :2].requires_grad_()
    other = alias(leaf).mul_(2)
    assert (other.data_ptr(), other.stride()) == (leaf.data_ptr(), leaf.stride())
    assert torch.autograd.grad(other.sum(), leaf)[0].eq(2).all()


def test_without_saved_tensor_hooks():
    seen, x = [], torch.ones(2, requires_grad=True)
    hooks = lambda name: torch.autograd.graph.saved_tensors_hooks(lambda _: seen.append(name), id)
    with hooks("outer"):
        with hooks("inner"):
            with without_saved_tensor_hooks():
                x.sin()
            x.sin()
        x.sin()
    assert seen == ["inner", "outer"]


def test_copy_all():
    targets = [torch.zeros(2), torch.zeros(3, dtype=torch.int64)]
    copy_all(targets, [torch.ones(2), torch.arange(3)])
    assert [target.tolist() for target in targets] == [[1, 1], [0, 1, 2]]


def test_functional_graph_returns_the_statistics_that_batch_norm_updates():
    def update(x, mean, variance):
        mean, variance = mean.clone(), variance.clone()
        batch_norm_that_declares_its_updates(x, None, None, mean, variance, True, 1, 0.1)
        return [mean]

    inputs = torch.randn(5, 3), torch.zeros(3), torch.ones(3)
    graph = functional_graph(update, [TensorSpec.of(t) for t in inputs], {})
    assert_same(graph(*inputs)[0], inputs[0].mean(0))


def test_a_product_is_worth_saving_and_what_follows_it_is_not():
    def joint(x, w, cotangent):
        product = x @ w
        return [product.sin().sum(), cotangent * product.cos()]

    layouts = [TensorSpec.of(torch.empty(shape)) for shape in ((4, 9), (9, 4), ())]
    saved = worth_saving(functional_graph(joint, layouts, {}), 2, 1)
    assert [tuple(node.meta["val"].shape) for node in saved] == [(4, 4)]


@pytest.mark.slow
def test_a_scatter_comes_before_its_readers():
    def fn(a, b, index):
        scattered = torch.zeros_like(a).index_put((index,), a, accumulate=True)
        return [(other := (a * b).sin()), other + scattered]

    inputs = torch.randn(3, 4, 4), torch.randn(4), torch.tensor([1, 2, 0])
    graph = functional_graph(fn, [TensorSpec.of(t) for t in inputs], {})
    assert_same(list(inductor_kernel(graph, {}, torch)[0](*inputs)), fn(*inputs))
