"""Lists the operators that a step calls, and notes its graph breaks without stopping it."""

import collections
import contextlib
import functools
import itertools
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._loop import scope
from .._operators import Operator, describe, flat_results
from .._restore.generators import GeneratorSaver, default_generators, generator_saver
from .._restore.savers import fork
from .._restore.tensors import TensorSaver
from .._storage import duplicate
from .._storage.layout import Layout
from .._tensors import is_plain, may_repeat_elements, strides_of
from .._torch.dispatch import DispatchMode, call_as_without_a_mode
from .._torch.modes import without_modes, without_saved_tensor_hooks
from .._torch.objects import version
from .._tree.code import has_an_except_clause
from .blind_spots import BlindSpots, is_validating
from .draws import Draw, can_draw_ahead, drawn_ahead
from .graph_break import GraphBreak, Remedy, users_frames
from .indexing import Gathered
from .opaque import Opaque, as_text, traced_call
from .specs import Call, Ref, TensorSpec, aten, map_nested

_LARGEST_LITERAL = 4096  # This counts elements.
_UNTRACEABLE_TENSOR = "uses a sparse, nested, quantised or subclassed tensor"
MISSES_A_WRITE = (
    "updates in place a tensor that it has indexed by a counter, or the part that it took "
    "(a[t, i] = v compiles, and a[t][i] = v does not)"
)


class _Outcome(NamedTuple):
    """What a draw or an opaque call gave in a real step."""

    op: Any
    layouts: list[Layout]  # Those of the tensors that it was given.
    result: Any  # This has `Ref(i)` where the operator returned the i-th of those.
    written: dict[int, Tensor]


class Tracer(DispatchMode):
    """Traces one step. The step runs to its end, and `breaks` then has its graph breaks.

    It traces one of the loop's real steps, unless it is given the tracer of a `real` one. Then it
    traces a *forked* step: an extra call of the body. Its writes to tensors are undone, and its
    draws and opaque calls only repeat the real step's results, so no generator is touched.
    """

    def __init__(self, real: "Tracer | None" = None) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.draws: list[Draw] = []
        self.opaques: list[Opaque] = []
        self.generators: list[GeneratorSaver] = []  # Those that operators are given.
        self.outside: dict[Ref, Tensor] = {}  # The tensors that the step did not make.
        # Those that it updates in place, each with whether that raises its version.
        self.written: dict[Ref, bool] = {}
        self.breaks: list[GraphBreak] = []
        self.gathered = Gathered()
        self.in_backward, self.is_forked = False, real is not None
        self.passed: Tensor | None = None  # The step clears this flag if one of its checks fails.
        # Once one call must stay in its place, no numbers can be drawn ahead of it.
        self._is_ordered: bool = real is not None and real._is_ordered
        self._outcomes: collections.deque[_Outcome] = collections.deque(
            real._outcomes if real else ()
        )
        self._token: Tensor | None = None
        self._refs: dict[int, tuple[weakref.ref[Tensor], Ref]] = {}
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._outside_storages: set[torch.UntypedStorage] = set()
        self._callers: set[types.FrameType] = set()
        self._count = 0
        self._on_exit = contextlib.ExitStack()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        # A cast that autocast has cached would look like a captured tensor.
        torch.clear_autocast_cache()
        with self._on_exit as stack:
            self._callers = set(users_frames())
            stack.callback(self._callers.clear)
            if self.is_forked:
                stack.enter_context(scope.entered(scope.Scope(proxies=scope.current().proxies)))
                # An enclosing `torch.utils.checkpoint` would count the tensors that are saved.
                stack.enter_context(without_saved_tensor_hooks())
                stack.callback(torch.clear_autocast_cache)
            with self, BlindSpots(self):
                yield

    def note(self, graph_break: GraphBreak) -> None:
        self.breaks.append(graph_break.located())

    def ref(self, tensor: Tensor) -> Ref:
        if self.gathered.is_stale(tensor):
            self.note(GraphBreak(MISSES_A_WRITE, Remedy.CLONE))
        held, ref = self._refs.get(id(tensor), (None, None))
        if held is not None and ref is not None and held() is tensor:
            return ref
        ref = self._name(tensor)
        if not is_plain(tensor):
            self.note(GraphBreak(_UNTRACEABLE_TENSOR))
        elif tensor.untyped_storage() in self._made:
            self.note(GraphBreak("makes a tensor in a way that cannot be followed"))
        else:
            self.outside[ref] = tensor
            self._outside_storages.add(tensor.untyped_storage())
        return ref

    def refuse_handlers(self, what: str) -> None:
        """A kernel raises that error too late for an `except` clause of the running code."""
        inside = itertools.takewhile(lambda frame: frame not in self._callers, users_frames())
        if any(has_an_except_clause(frame.f_code) for frame in inside):
            self.note(GraphBreak(f"may catch the error of {what}", Remedy.WHERE))

    def require(self, tensor: Tensor, value: int) -> None:
        """Eager code raises unless all of `tensor` is `value`. A kernel notes that in `passed`."""
        self.refuse_handlers("a check on values")
        tensor = torch.func.debug_unwrap(tensor)
        if self.passed is None:
            with without_modes():
                self.passed = torch.ones((), dtype=torch.bool, device=tensor.device)
        arguments = self._written(self.passed), self.ref(tensor), value
        self.calls.append(Call(_require, arguments, {}, []))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, describe(op)
        if op is aten.lift_fresh.default:
            return self._literal(args[0])
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if op is aten._local_scalar_dense.default and is_validating(args[0]):
            self.require(args[0], value := op(*args))
            return value
        if (graph_break := _why_not_static(operator, args)) is not None:
            self.note(graph_break)
        tensors: list[Tensor] = []
        arguments = map_nested(functools.partial(_numbered, tensors), (args, kwargs))
        refs = list(map(self.ref, tensors))
        if "as_strided" in operator.name and not self.breaks:
            self._pin_strides(args[0])
        written = list(operator.written_tensors(args, kwargs))
        for tensor in written:
            self._note_write(tensor)
        draws = operator.draws(args, kwargs)
        is_opaque = op.namespace not in ("aten", "prims") or operator.is_fused_rnn
        try:
            if draws or is_opaque:
                indices = [i for i, t in enumerate(tensors) if any(t is w for w in written)]
                result, layouts = self._run_once(operator, args, kwargs, tensors, indices)
            else:
                result = call_as_without_a_mode(op, args, kwargs)
        except Exception:
            self.note(GraphBreak(f"catches an error from {operator.name}", Remedy.WHERE))
            raise
        results = flat_results(result)
        # Flash and cuDNN attention also return their sequence lengths, which are only shapes.
        takes_values = any(item is not None and not isinstance(item, Tensor) for item in results)
        if takes_values and "attention" not in operator.name and graph_break is None:
            self.note(GraphBreak(f"takes a Python value from {operator.name}", Remedy.WHERE))
        made = [self._result(t, tensors) if isinstance(t, Tensor) else None for t in results]
        if self.breaks:
            return result
        by_ref = map_nested(lambda a: refs[a.number] if type(a) is Ref else a, arguments)
        call = Call(op, by_ref[0], by_ref[1], made)
        if operator.name == "_linalg_check_errors":
            # A derivative's solver checks only under a dispatch mode, so eager checks nothing.
            if not self.in_backward:
                self.require(args[0], 0)
        elif is_opaque or (draws and (self._is_ordered or not can_draw_ahead(op, tensors, kwargs))):
            new = [place for place, ref in enumerate(made) if ref is not None and ref not in refs]
            specs = [TensorSpec.dense(t) for t in (*(results[i] for i in new), *written)]
            opaque = Opaque(op, arguments, layouts, indices, new, specs, torch.is_grad_enabled())
            self._add_opaque(opaque, refs, [made[place] for place in new])
        elif draws:
            like = [TensorSpec(tuple(t.shape), t.strides, t.dtype, t.device) for t in layouts]
            draw, call = drawn_ahead(call, self._name(), like, results[-1])
            self.draws.append(draw)
            self.calls.append(call)
        else:
            self.calls.append(call)
        return result

    def _run_once(
        self, operator: Operator, args: Any, kwargs: Any, tensors: list[Tensor], written: list[int]
    ) -> tuple[Any, list[Layout]]:
        """Runs a draw or an opaque call, unless the real step has. Also returns the layouts."""
        op, saver = operator.op, generator_saver(operator.argument("generator", args, kwargs))
        self.generators += filter(None, [saver])
        if self.breaks and not self.is_forked:
            return call_as_without_a_mode(op, args, kwargs), []
        layouts = list(map(Layout.of, tensors))
        if not self.is_forked:
            result = call_as_without_a_mode(op, args, kwargs)
            places = {id(tensor): Ref(index) for index, tensor in enumerate(tensors)}
            kept = map_nested(lambda item: places.get(id(item)) or _copy(item), result)
            values = {index: duplicate(tensors[index]) for index in written}
            self._outcomes.append(_Outcome(op, layouts, kept, values))
            return result, layouts
        outcome = self._outcomes.popleft() if self._outcomes and not self.in_backward else None
        shapes = [layout.shape for layout in layouts]
        if outcome and outcome.op is op and [one.shape for one in outcome.layouts] == shapes:
            for index, tensor in outcome.written.items():
                tensors[index].copy_(tensor)
            restore = lambda item: tensors[item.number] if type(item) is Ref else _copy(item)  # noqa: E731
            return map_nested(restore, outcome.result), outcome.layouts
        if not self.in_backward:
            self.note(GraphBreak("calls other operators when it is called again"))
        elif operator.draws(args, kwargs):
            self.note(GraphBreak("draws random numbers in backward"))
        with fork([*default_generators(), *self.generators] if self.breaks else []):
            return call_as_without_a_mode(op, args, kwargs), layouts

    def _add_opaque(self, opaque: Opaque, inputs: list[Ref], results: list[Ref | None]) -> None:
        self._is_ordered, token = True, None
        if not self.in_backward:
            if self._token is None:
                self._token = torch.zeros((), dtype=torch.bool, device="cpu")
            token = self._written(self._token)
        args = (len(self.opaques), as_text(opaque.specs), opaque.written, token, inputs)
        self.calls.append(Call(traced_call, args, {}, results))
        self.opaques.append(opaque)

    def _written(self, tensor: Tensor) -> Ref:
        """For a tensor of our own, which the kernels carry from step to step like a buffer."""
        self.written[ref := self.ref(tensor)] = False
        return ref

    def _name(self, tensor: Tensor | None = None) -> Ref:
        self._count += 1
        ref = Ref(self._count)
        if tensor is not None:
            self._refs[id(tensor)] = (weakref.ref(tensor), ref)
        return ref

    def _result(self, tensor: Tensor, args: Sequence[Any]) -> Ref:
        if any(tensor is argument for argument in args):
            return self.ref(tensor)
        if not is_plain(tensor):
            self.note(GraphBreak(_UNTRACEABLE_TENSOR))
        elif (storage := tensor.untyped_storage()) not in self._outside_storages:
            self._made.add(storage)
        return self._name(tensor)

    def _literal(self, tensor: Tensor) -> Tensor:
        """For `torch.tensor(...)` in the body, the values become part of the trace."""
        ref = self._result(tensor, ())
        if tensor.numel() > _LARGEST_LITERAL:
            self.note(GraphBreak("makes a large tensor from Python or NumPy data", Remedy.OUTSIDE))
        elif not self.breaks:
            arguments = (tensor.tolist(), tensor.shape, tensor.dtype, tensor.device)
            self.calls.append(Call(literal, arguments, {}, [ref]))
        return tensor

    def _pin_strides(self, tensor: Tensor) -> None:
        """A kernel may give its inputs other strides, and the compiler may lose a view's offset."""
        storage = tensor.untyped_storage()
        if storage not in self._made or storage.nbytes() != tensor.nbytes:
            reason = "calls as_strided on a view or on a tensor that it did not make"
            self.note(GraphBreak(reason, Remedy.CLONE))
        self.calls.append(Call(require_strides, (self.ref(tensor), strides_of(tensor)), {}, []))

    def _note_write(self, tensor: Tensor) -> None:
        if not is_plain(tensor):
            return
        self.gathered.note_write(tensor)
        if tensor.untyped_storage() in self._made:
            return
        for ref, other in self.outside.items():
            if other.untyped_storage() is tensor.untyped_storage() and ref not in self.written:
                self.written[ref] = False
                if may_repeat_elements(other):
                    reason = "updates in place a tensor whose elements share memory"
                    self.note(GraphBreak(reason, Remedy.CLONE))
                elif self.is_forked:
                    self._on_exit.enter_context(fork([TensorSaver(other).keep_copy()]))
                    self._on_exit.callback(self._note_version, ref, version(other))

    def _note_version(self, ref: Ref, before: int) -> None:
        self.written[ref] = version(self.outside[ref]) != before


OPAQUE_CALL = Tracer._run_once.__code__


def literal(values: Any, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    if not shape:
        return torch.full((), values, dtype=dtype, device=device)
    return torch.tensor(values, dtype=dtype, device=device).reshape(shape)


def require_strides(tensor: Tensor, strides: list[int]) -> None:
    if strides_of(tensor) != strides:
        raise GraphBreak("calls as_strided on a tensor that has other strides in a kernel")


def _require(passed: Tensor, tensor: Tensor, value: int) -> None:
    # Inductor fails on a comparison of booleans.
    passed.logical_and_((tensor.int() == int(value)).all().to(passed.device))


def _numbered(tensors: list[Tensor], item: Any) -> Any:
    if not isinstance(item, Tensor):
        return item
    tensors.append(item)
    return Ref(len(tensors) - 1)


def _copy(item: Any) -> Any:
    return duplicate(item) if isinstance(item, Tensor) else item


@functools.cache
def _tags(op: Any) -> frozenset[str]:
    return frozenset(tag.name for tag in op.tags)


def _why_not_static(operator: Operator, args: Sequence[Any]) -> GraphBreak | None:
    op, name = operator.op, operator.name
    if "c10d" in op.namespace or (op.namespace not in ("aten", "prims") and op.is_view):
        return GraphBreak(f"calls {op.name()}", Remedy.OUTSIDE)
    if name == "is_same_size":
        return GraphBreak("uses forward mode (jvp, jacfwd, hessian), or calls is_same_size")
    if "data_dependent_output" in _tags(op):
        return GraphBreak(
            f"reads a tensor's value ({name.replace('_local_scalar_dense', 'item')})", Remedy.WHERE
        )
    if op is aten.index.Tensor:
        dynamic = any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
    else:
        dynamic = "dynamic_output_shape" in _tags(op)
    if dynamic:
        return GraphBreak(f"makes a tensor whose shape depends on values ({name})", Remedy.MASK)
    return None
