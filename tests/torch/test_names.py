"""Each match on the name of a node, a frame or a mode. A rename in PyTorch fails one of these."""

import importlib
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from checkpointing._operators import has_statistics
from checkpointing._torch import compiler, modes, node_names
from checkpointing._torch.foreign_patches import (
    inductor_calls,
    intercepted_builtin,
    numpy_calls,
    version_raises,
)
from checkpointing._torch.graph import Ownership, edge_of, saved_argument_names, saved_scalar_names
from checkpointing._verify.events import Events
from tests.oracle import leaf


def updated_through_a_view(x):
    x = x.sin()
    x[0].mul_(2)
    return x


NODES = [
    (node_names.only_changes_layout, lambda x: x[...]),
    (node_names.only_changes_layout, lambda x: x.as_strided((2,), (1,))),
    (node_names.only_changes_layout, torch.clone),
    (node_names.only_changes_layout, lambda x: x.cdouble().conj()),
    (node_names.only_changes_layout, torch._neg_view),
    (node_names.only_changes_layout, lambda x: x.t().reshape(3, 1, 3)),
    (node_names.only_changes_layout, lambda x: x.t().reshape(9)),
    (node_names.only_changes_layout, lambda x: x.view(9)),
    (node_names.only_changes_layout, torch.Tensor.float),
    (node_names.updates_a_view, updated_through_a_view),
    (node_names.is_convolution, lambda x: F.conv1d(x[None], torch.ones(1, 3, 1))),
    (node_names.is_transpose, torch.t),
    (node_names.is_cast, torch.Tensor.float),
    (node_names.is_copy, lambda x: torch.zeros(3, 3).copy_(x)),
    (has_statistics, lambda x: F.batch_norm(x, None, None, training=True)),
]


@pytest.mark.parametrize(("matches", "make"), NODES)
def test_nodes(matches, make):
    assert matches(node_names.name_of(make(leaf(3, 3)).grad_fn))
    assert not matches(node_names.name_of(leaf(3).sin().grad_fn))


def test_a_reentrant_checkpoint():
    node = checkpoint(torch.sin, leaf(3), use_reentrant=True).grad_fn
    assert node_names.is_reentrant_checkpoint(type(node))


def test_the_attributes_in_which_a_node_keeps_its_constants():
    node = F.leaky_relu(leaf(3), 0.25).grad_fn
    assert [getattr(node, name) for name in saved_scalar_names(type(node))] == [0.25]


def test_the_node_of_a_scripted_function():
    function = torch.jit.CompilationUnit("def f(x):\n    return (x * x + x).tanh() * x\n").f
    set_inlining = torch._C._debug_set_autodiff_subgraph_inlining
    try:
        set_inlining(False)
        results = [function(leaf(3)) for _ in range(4)]
    finally:
        set_inlining(True)
    nodes = Ownership().walk([edge_of(results[-1])])[0]
    assert any(node_names.is_compiled(node_names.name_of(node)) for node in nodes)


def frames_during(run):
    seen = []
    sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame))
    try:
        run()
    finally:
        sys.setprofile(None)
    return seen


def test_the_node_and_the_frames_of_compiled_code():
    buffer = torch.zeros(3)
    compiled = torch.compile(lambda x: x.sin() + buffer.add_(1), backend="aot_eager")
    assert node_names.is_compiled(node_names.name_of(compiled(leaf(3)).grad_fn))
    assert any(map(compiler.is_compiled_frame, frames_during(lambda: compiled(leaf(3)))))
    assert not any(map(compiler.is_compiled_frame, frames_during(lambda: leaf(3).sin())))


def test_the_frame_of_an_operator():
    assert any(map(compiler.is_operator_frame, frames_during(lambda: torch.ops.aten.sin(leaf(3)))))


def test_the_frame_of_an_import(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    frames = frames_during(lambda: importlib.import_module("colorsys"))
    assert sum(map(compiler.is_import_frame, frames)) == 1


def test_the_frame_of_a_patched_method():
    found, tensor = [], torch.ones(2)

    def listener(run, tensor):
        found.append(intercepted_builtin(sys._getframe(1)))
        return run(tensor)

    with numpy_calls.listening(listener):
        tensor.numpy()
    assert [(builtin.__name__, builtin.__self__ is tensor) for builtin in found] == [
        ("numpy", True)
    ]


@pytest.mark.slow
def test_inductor_announces_its_writes_and_checks_its_first_call():
    buffer, announced, checked, lifted = torch.zeros(3), [], [], []

    def announce(run, tensors):
        tensors = list(tensors)
        announced.append((compiler.is_called_by_compiled_code(), [t.sum().item() for t in tensors]))
        run(tensors)

    @torch.library.custom_op("names::probe", mutates_args=())
    def probe(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    def call_graph(run, graph, inputs):
        with modes.lifting_the_first_calls_check() as check:
            lifted.append(modes.dispatch_modes())
            with check:
                checked.append(bool(modes.dispatch_modes()))
                return run(graph, inputs)

    probe.register_fake(torch.empty_like)
    importlib.import_module(inductor_calls.module)
    compiled = torch.compile(lambda x: probe(x) + buffer.add_(1))
    with version_raises.listening(announce), inductor_calls.listening(call_graph):
        compiled(torch.ones(3))
    assert (True, [0.0]) in announced
    assert (lifted, checked) == ([[]], [True])


def test_the_frames_that_register_hooks_and_call_compiled_code():
    x, events = leaf(3).sin(), Events()
    compiled = torch.compile(lambda x, factor: x * factor, backend="eager")
    script = torch.jit.CompilationUnit("def f(x, factor: float):\n    return x * factor\n").f
    with events.watching():
        x.register_hook(print)
        x.grad_fn.register_prehook(print)
        results = compiled(x, 0.5), script(x, 0.25)
    assert [edge for _, edge in events.hooks] == [edge_of(x), None]
    assert [events.call_of(y.grad_fn).constants[-4] for y in results] == [0.5, 0.25]


def test_the_attributes_in_which_a_node_keeps_its_arguments():
    x = leaf(3)
    assert saved_argument_names(type(x.max(0).values.grad_fn)) == []
    assert saved_argument_names(type(x[x > 0].grad_fn)) == ["_raw_saved_indices"]
    assert saved_argument_names(type(x.where(x > 0, 0).grad_fn)) == ["_raw_saved_condition"]
