"""Matches on the names of nodes, frames, attributes and operators, which a rename would silence."""

import importlib
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from checkpointing._operators import facts, has_statistics
from checkpointing._torch import compiler, graph, modes, node_names, objects
from checkpointing._torch.compiled_reads import attributes_read_by, entries_read_by
from checkpointing._torch.copies import after_shallow_copies
from checkpointing._torch.foreign_patches import (
    inductor_calls,
    intercepted_builtin,
    numpy_calls,
    version_raises,
)
from checkpointing._torch.functorch import transforms
from checkpointing._torch.graph import Ownership, edge_of, saved_argument_names, saved_scalar_names
from checkpointing._torch.hook_tables import skip_backward_unless
from checkpointing._torch.patches import watching_module_calls
from checkpointing._torch.rerunning import saved_workspaces
from checkpointing._torch.subclasses import inner_tensors
from checkpointing._verify.events import Events
from tests.fuzz.programs import Product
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
    assert saved_argument_names(type(F.embedding(torch.tensor([0]), leaf(2, 2)).grad_fn)) == [
        "_raw_saved_indices"
    ]
    reduced = x.scatter_reduce(0, torch.tensor([0]), x, "sum")
    assert saved_argument_names(type(reduced.grad_fn)) == ["_raw_saved_index", "_raw_saved_src"]


def test_some_node_saves_each_argument_that_is_looked_for():
    kinds = [kind for kind in vars(torch._C._functions).values() if isinstance(kind, type)]
    names = {name for kind in kinds for name in saved_argument_names(kind)}
    assert {f"_raw_saved_{name}" for name in graph._ARGUMENTS} <= names


@pytest.mark.parametrize(
    "make",
    [
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.embedding_bag(torch.tensor([[0, 1]]), x),
        lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3),
        lambda x: F.ctc_loss(x[:, None], torch.tensor([[1]]), (3,), (1,), reduction="none"),
    ],
)
def test_the_attributes_in_which_a_node_keeps_its_workspaces(make):
    assert saved_workspaces(make(leaf(3, 3)).grad_fn)
    assert not saved_workspaces(leaf(3).exp().grad_fn)


def test_the_operators_that_are_known_by_name():
    names = facts._UNINITIALISED | facts._BUFFERS | facts._OVERWRITES | facts._CHANGES_NO_VALUES
    names |= {*facts._HIDDEN_STATE, *facts._FUSED_RNNS, "_local_scalar_dense", "lift_fresh"}
    assert [name for name in sorted(names) if not hasattr(torch.ops.aten, name)] == []
    assert objects.schema_of(torch.ops.aten.sin_.default).is_mutable


def test_the_hook_that_unpacks_a_functions_saved_tensor():
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.clone):
        result = Product.apply(leaf(3), leaf(3))
    assert result.grad_fn._raw_saved_tensors[0].unpack_hook is torch.clone


def test_the_method_by_which_the_engine_calls_a_functions_backward():
    x = leaf(3)
    result = Product.apply(x, x)
    loss = result.sum()
    loss.register_hook(lambda _: skip_backward_unless(result.grad_fn, lambda _: False))
    assert torch.autograd.grad(loss, x, allow_unused=True) == (None,)


def test_the_transforms():
    def note(x):
        seen.append(transforms())
        return x.sum()

    seen, x = [], torch.ones(2)
    torch.vmap(torch.func.grad(note))(x)
    torch.func.jvp(note, (x,), (x,))
    torch.func.functionalize(note)(x)
    assert seen == [["Vmap", "Grad"], ["Jvp"], ["Functionalize"]]


def test_the_attributes_of_compiled_functions_and_modules():
    function, in_place = lambda x: x, nn.Tanh()
    assert objects.compiled_original(torch.compile(function, backend="eager")) is function
    in_place.compile(backend="eager")
    for module in (in_place, torch.compile(nn.Tanh(), backend="eager")):
        assert objects.hides_its_calls(module)
    assert not objects.hides_its_calls(nn.Tanh())


def test_the_attributes_of_a_lazy_module_a_distribution_and_a_wrapper():
    assert objects.is_uninitialised(nn.LazyLinear(2))
    assert vars(torch.distributions.Normal(0, 1)).keys() & set(objects.BATCH_SHAPE_ATTRIBUTES)
    assert inner_tensors(torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged))


def test_the_method_by_which_data_parallel_copies_a_module():
    module, copies = nn.Tanh(), []
    after_shallow_copies(module, lambda _, copy: copies.append(copy))
    assert "_replicate_for_data_parallel" in nn.parallel.replicate.__code__.co_names
    assert [module._replicate_for_data_parallel()] == copies


def test_the_warning_about_global_hooks_on_a_compiled_module():
    compiled = torch.compile(nn.Tanh(), backend="eager")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with watching_module_calls(lambda _: None):
            compiled(torch.ones(2))


def test_the_frames_and_the_guards_that_show_what_compiled_code_reads():
    settings, events = {"scale": 0.375}, Events()
    compiled = torch.compile(lambda x: x * settings["scale"], backend="eager")
    with events.watching():
        result = compiled(leaf(3))
    tables = events.call_of(result.grad_fn).constants[-3:]
    assert 0.375 in [value for table in tables for value in table.value.values()]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_nodes_that_show_what_a_script_reads():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.unread = 0.5, 0.25

        def forward(self, x: torch.Tensor, table: dict[str, float]):
            return x * self.scale * table["read"]

    method = torch.jit.script(Scaled()).forward
    assert attributes_read_by(method) == [0.5]
    assert entries_read_by(method, {"read": 2.0, "unread": 3.0}) == [2.0]
