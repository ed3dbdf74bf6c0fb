"""The private calls that the engine rests on. A new PyTorch that changes one fails here first."""

import random
import weakref

import pytest
import torch
from torch import nn

from checkpointing._torch.exchange import exchange
from checkpointing._torch.graph import (
    Ownership,
    after_backward,
    backpropagate,
    edge_of,
    gradient_shapes,
    is_leaf_node,
    is_node_of,
    is_wanted,
    next_node_number,
    node_number,
    retains_graph,
    saved_tensors,
    search,
    take_saved,
)
from checkpointing._torch.objects import (
    accumulation_hooks,
    global_python_generator,
    is_transformed,
    module_tables,
    raw_fields,
    set_version,
    tensor_hooks,
    version,
)
from checkpointing._torch.patches import (
    rewriting_function_arguments,
    watching_gradients,
    watching_module_calls,
)
from tests.fuzz.programs import Product
from tests.oracle import assert_same, leaf


def during_backward(tensor, look):
    seen = []
    tensor.register_hook(lambda _: seen.append(look()))
    return seen


def test_nodes_are_numbered_in_order():
    number = next_node_number()
    assert node_number(leaf(2).sin().grad_fn) == number
    assert next_node_number() == number + 1


def test_walk_stops_at_older_nodes_and_at_leaves():
    w = leaf(2)
    old, ownership = w.sin(), Ownership.from_now()
    inner = old.cos()
    out = inner * w
    nodes, exits = ownership.walk([edge_of(out)])
    assert nodes == [out.grad_fn, inner.grad_fn]
    (accumulator, _), edge = exits
    assert is_leaf_node(accumulator) and accumulator.variable is w
    assert edge == (old.grad_fn, 0)


@pytest.mark.parametrize(("limit", "found", "truncated"), [(2, 3, True), (4, 4, False)])
def test_search_says_whether_it_stopped_at_its_limit(limit, found, truncated):
    result = search([edge_of(leaf(2).sin().cos().exp())], limit=limit)
    assert (len(result.edges), result.truncated) == (found, truncated)


def test_is_node_of():
    out = Product.apply(leaf(2), leaf(2))
    assert is_node_of(out.grad_fn, Product)
    assert not is_node_of(out.sin().grad_fn, Product)


def test_gradient_shapes():
    node = leaf(5).split(3)[0].grad_fn
    shapes = [(tuple(shape), dtype) for shape, dtype in gradient_shapes(node)]
    assert shapes == [((3,), torch.float64), ((2,), torch.float64)]


@pytest.mark.parametrize("multiply", [torch.mul, Product.apply])
def test_saved_tensors(multiply):
    a, b = leaf(2), leaf(2)
    out = multiply(a, b)
    assert {t.data_ptr() for t in saved_tensors(out.grad_fn)} == {
        a.data_ptr(),
        b.data_ptr(),
    }


def test_backpropagate_from_edges_to_edges():
    w, unused, edge = leaf(2), leaf(2), torch.autograd.graph.get_gradient_edge
    found = backpropagate([edge(w.sin())], [torch.ones(2)], [edge(w), unused])
    assert_same(list(found), [w.cos(), None])
    assert w.grad is None


@pytest.mark.parametrize("way", ["grad", "inputs"])
def test_is_wanted(way):
    a, b = leaf(2), leaf(2)
    out = a * b
    seen = during_backward(out, lambda: [is_wanted(n) for n, _ in edges])
    edges = out.grad_fn.next_functions
    torch.autograd.grad(out.sum(), a) if way == "grad" else out.sum().backward(inputs=[a])
    assert seen == [[True, False]]


def test_retains_graph():
    out = leaf(1).sin()
    seen = during_backward(out, retains_graph)
    out.backward(retain_graph=True)
    out.backward()
    assert seen == [True, False]


def test_take_saved():
    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(kept := torch.ones(1))
            ctx.kept = weakref.ref(kept.untyped_storage())
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            assert take_saved(ctx) == [1]
            alive.append(ctx.kept() is not None)
            return grad

    out, alive = Saving.apply(leaf(1)), []
    out.backward(retain_graph=True)
    out.backward()
    assert alive == [True, False]


def test_after_backward():
    w, late = leaf(1), []
    out = w.sin()
    during_backward(out, lambda: after_backward(lambda: late.append(w.grad)))
    out.backward()
    assert_same(late, [w.cos()])


def test_tensor_hooks_are_live():
    w = leaf(1)
    assert not tensor_hooks(w)
    handle = w.register_hook(torch.neg)
    tensor_hooks(w)[handle.id] = lambda grad: 3 * grad
    w.backward()
    assert w.grad == 3


def test_accumulation_hooks_are_live():
    w, seen = leaf(1), []
    handle = w.register_post_accumulate_grad_hook(lambda _: None)
    accumulation_hooks(w)[handle.id] = seen.append
    w.backward()
    assert seen == [w]


def test_module_calls_are_watched_only_meanwhile():
    model, seen = nn.Sequential(nn.Tanh()), []
    with watching_module_calls(seen.append):
        model(torch.ones(1))
    model(torch.ones(1))
    assert seen == [model, model[0]]


def test_version_is_read_and_rewound():
    tensor = torch.ones(2).add_(1)
    assert version(tensor) == 1
    set_version(tensor, 0)
    assert version(tensor.detach()) == 0
    with torch.inference_mode():
        assert version(torch.ones(2)) == 0


def test_module_tables_are_live():
    module, other = nn.Sequential(nn.BatchNorm1d(2)), torch.ones(2)
    assert module_tables(module)[2] == {"0": module[0]}
    parameters, buffers, _ = module_tables(module[0])
    buffers["running_mean"] = other
    assert parameters["weight"] is module[0].weight and module[0].running_mean is other


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_is_transformed():
    seen = [is_transformed()]
    torch.vmap(lambda x: seen.append(is_transformed()) or x)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        seen.append(is_transformed())
    assert seen == [False, True, True]


def test_raw_fields_follow_the_generator():
    generator = global_python_generator()
    state, raw = random.getstate(), raw_fields(generator, random.Random.__mro__[1]).raw
    random.random()
    assert raw_fields(generator, random.Random.__mro__[1]).raw != raw
    random.setstate(state)
    assert raw_fields(generator, random.Random.__mro__[1]).raw == raw


def test_function_arguments_are_rewritten_only_meanwhile():
    a, b = torch.tensor(2.0), torch.tensor(3.0)
    with rewriting_function_arguments(lambda args: (args[0], args[0])):
        assert Product.apply(a, b) == 4
    assert Product.apply(a, b) == 6


def test_watching_gradients():
    x, seen = torch.ones(1, requires_grad=True), []
    before = torch.autograd._engine_run_backward
    with watching_gradients(lambda _, __, by, keep: seen.append((by[0] is x, keep))):
        torch.autograd.grad(x.sin(), x, create_graph=True)
    assert seen == [(True, True)]
    assert torch.autograd._engine_run_backward is before


def test_two_tensors_exchange_their_graphs_and_hooks():
    one, other = torch.ones(2, requires_grad=True) * 2, torch.zeros(2)
    node, handle = one.grad_fn, one.register_hook(print)
    assert exchange(one, other)
    assert one.grad_fn is None and other.grad_fn is node
    assert not one._backward_hooks and handle.id in other._backward_hooks
    other.retain_grad()
    assert not exchange(one, other) and other.grad_fn is node
