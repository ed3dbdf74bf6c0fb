"""Lists the operators that a step calls, and notes the first graph break without stopping it."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._record.operators import Operator, describe
from .._replay import scope
from .._replay.generators import default_generators, generator_saver
from .._replay.savers import Saver, fork
from .._replay.tensor_saver import TensorSaver
from .._tensors import is_plain, may_repeat_elements, strides_of
from .._torch.dispatch import DispatchMode
from .._torch.modes import without_saved_tensor_hooks
from .._torch.objects import version
from .blind_spots import BlindSpots
from .graph_break import GraphBreak

aten = torch.ops.aten

_LARGEST_LITERAL = 4096  # This counts elements.
_UNTRACEABLE_TENSOR = "uses a sparse, nested, quantised or subclassed tensor"
# The results of these operators depend on grad mode.
_FUSED_RNNS = ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn")
BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)


class Ref(NamedTuple):
    """A tensor of a trace."""

    number: int


class TensorSpec(NamedTuple):
    """All that a kernel assumes about a tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @classmethod
    def dense(cls, tensor: Tensor) -> "TensorSpec":
        """The spec of a dense copy. Dimensions of size one always get the same strides."""
        shape, stride, size = tuple(tensor.shape), [0] * tensor.dim(), 1
        order = list(range(tensor.dim()))
        if not tensor.is_contiguous():
            order.sort(key=torch.empty_like(tensor).stride().__getitem__, reverse=True)
        for dim in reversed(order):
            stride[dim], size = size, size * max(1, shape[dim])
        return cls(shape, tuple(stride), tensor.dtype, tensor.device)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


class Call(NamedTuple):
    """One operator of a trace, with a `Ref` in place of each tensor."""

    op: Any
    args: Any
    kwargs: dict[str, Any]
    results: list[Ref | None]


class Draw(NamedTuple):
    """Random numbers that depend on no tensor's values, and so can be drawn ahead."""

    ref: Ref
    spec: TensorSpec
    make: Callable[[], Tensor]


def map_nested(fn: Callable[[Any], Any], item: Any) -> Any:
    if type(item) in (tuple, list):
        return type(item)([map_nested(fn, part) for part in item])
    if type(item) is dict:
        return {key: map_nested(fn, part) for key, part in item.items()}
    return fn(item)


class Tracer(DispatchMode):
    """Traces one step. The step runs to its end, and `graph_break` is then set if it had one.

    A `forked` step is an extra call of the body, so its effects on tensors and generators are
    undone. Otherwise it is one of the loop's real steps.
    """

    def __init__(self, *, forked: bool) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.draws: list[Draw] = []
        self.outside: dict[Ref, Tensor] = {}  # The tensors that the step did not make.
        # Those that it updates in place, each with whether that raises its version.
        self.written: dict[Ref, bool] = {}
        self.graph_break: GraphBreak | None = None
        self._forked = forked
        self._refs: dict[int, tuple[weakref.ref[Tensor], Ref]] = {}
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._outside_storages: set[torch.UntypedStorage] = set()
        self._count = 0
        self._on_exit = contextlib.ExitStack()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        # A cast that autocast has cached would look like a captured tensor.
        torch.clear_autocast_cache()
        with self._on_exit as stack:
            if self._forked:
                stack.enter_context(scope.entered(scope.Scope(proxies=scope.current().proxies)))
                # An enclosing `torch.utils.checkpoint` would count the tensors that are saved.
                stack.enter_context(without_saved_tensor_hooks())
                stack.callback(torch.clear_autocast_cache)
                stack.enter_context(fork(default_generators()))
            with self, BlindSpots(self._note, forked=self._forked):
                yield

    def ref(self, tensor: Tensor) -> Ref:
        held, ref = self._refs.get(id(tensor), (None, None))
        if held is not None and ref is not None and held() is tensor:
            return ref
        ref = self._name(tensor)
        if not _is_traceable(tensor):
            self._note(GraphBreak(_UNTRACEABLE_TENSOR))
        elif tensor.untyped_storage() in self._made:
            self._note(GraphBreak("makes a tensor in a way that cannot be followed"))
        else:
            self.outside[ref] = tensor
            self._outside_storages.add(tensor.untyped_storage())
        return ref

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.lift_fresh.default:
            return self._literal(args[0])
        operator = describe(op)
        if (reason := _why_not_static(op, args)) is not None:
            self._note(GraphBreak(reason))
        refs = map_nested(lambda a: self.ref(a) if isinstance(a, Tensor) else a, (args, kwargs))
        if "as_strided" in op.name() and self.graph_break is None:
            self._pin_strides(args[0])
        self._note_effects(operator, args, kwargs)
        try:
            result = op(*args, **kwargs)
        except Exception:
            self._note(GraphBreak(f"catches an error from {op.overloadpacket.__name__}"))
            raise
        results = list(result) if isinstance(result, (tuple, list)) else [result]
        # Flash and cuDNN attention also return their sequence lengths, which are only shapes.
        takes_values = any(item is not None and not isinstance(item, Tensor) for item in results)
        if takes_values and "attention" not in operator.name:
            name = op.overloadpacket.__name__
            self._note(GraphBreak(f"takes a Python value from a tensor ({name})"))
        made = [self._result(t, args) if isinstance(t, Tensor) else None for t in results]
        call = Call(op, refs[0], refs[1], made)
        if operator.draws(args, kwargs) and self.graph_break is None:
            self._draw_ahead(call, args, kwargs, results[-1])
        else:
            self.calls.append(call)
        return result

    def _note(self, graph_break: GraphBreak) -> None:
        self.graph_break = self.graph_break or graph_break.located()

    def _note_effects(self, operator: Operator, args: Any, kwargs: Any) -> None:
        """Notes the tensors that `operator` is about to write to, and its generator."""
        for tensor in operator.written_tensors(args, kwargs):
            self._note_write(tensor)
        if self._forked:
            self._restore_on_exit(generator_saver(operator.argument("generator", args, kwargs)))

    def _restore_on_exit(self, saver: Saver | None) -> None:
        self._on_exit.enter_context(fork([] if saver is None else [saver]))

    def _name(self, tensor: Tensor | None = None) -> Ref:
        self._count += 1
        ref = Ref(self._count)
        if tensor is not None:
            self._refs[id(tensor)] = (weakref.ref(tensor), ref)
        return ref

    def _result(self, tensor: Tensor, args: Sequence[Any]) -> Ref:
        if any(tensor is argument for argument in args):
            return self.ref(tensor)
        if not _is_traceable(tensor):
            self._note(GraphBreak(_UNTRACEABLE_TENSOR))
        elif (storage := tensor.untyped_storage()) not in self._outside_storages:
            self._made.add(storage)
        return self._name(tensor)

    def _literal(self, tensor: Tensor) -> Tensor:
        """For `torch.tensor(...)` in the body, the values become part of the trace."""
        ref = self._result(tensor, ())
        if tensor.numel() > _LARGEST_LITERAL:
            self._note(GraphBreak("makes a large tensor from Python or NumPy data"))
        elif self.graph_break is None:
            arguments = (tensor.tolist(), tensor.shape, tensor.dtype, tensor.device)
            self.calls.append(Call(literal, arguments, {}, [ref]))
        return tensor

    def _pin_strides(self, tensor: Tensor) -> None:
        """A kernel may give its inputs other strides, and the compiler may lose a view's offset."""
        storage = tensor.untyped_storage()
        if storage not in self._made or storage.nbytes() != tensor.nbytes:
            self._note(GraphBreak("calls as_strided on a view or on a tensor that it did not make"))
        self.calls.append(Call(require_strides, (self.ref(tensor), strides_of(tensor)), {}, []))

    def _note_write(self, tensor: Tensor) -> None:
        if not _is_traceable(tensor) or tensor.untyped_storage() in self._made:
            return
        for ref, other in self.outside.items():
            if other.untyped_storage() is tensor.untyped_storage() and ref not in self.written:
                self.written[ref] = False
                if may_repeat_elements(other):
                    self._note(GraphBreak("updates in place a tensor whose elements share memory"))
                elif self._forked:
                    self._restore_on_exit(TensorSaver(other).keep_copy(silent=True))
                    self._on_exit.callback(self._note_version, ref, version(other))

    def _note_version(self, ref: Ref, before: int) -> None:
        self.written[ref] = version(self.outside[ref]) != before

    def _draw_ahead(self, call: Call, args: Any, kwargs: Any, numbers: Tensor) -> None:
        op, tensors = call.op, [a for a in (*args, *kwargs.values()) if isinstance(a, Tensor)]
        name = op.overloadpacket.__name__
        by_shape = name.endswith(("_", "_like")) or op in (
            aten.bernoulli.p,
            aten.native_dropout.default,
        )
        if len(tensors) > by_shape or "out" in kwargs:
            self._note(
                GraphBreak(f"draws random numbers that depend on a tensor's values ({name})")
            )
            return
        like = [TensorSpec.of(tensor) for tensor in tensors]
        make = functools.partial(_draw, op, like, args[len(like) :], kwargs)
        self.draws.append(
            Draw(noise := self._name(), TensorSpec.of(torch.empty_like(numbers)), make)
        )
        if op is aten.native_dropout.default:
            self.calls.append(Call(dropout, (call.args[0], noise, args[1]), {}, call.results))
        elif name.endswith("_"):
            self.calls.append(Call(aten.copy_.default, (call.args[0], noise), {}, call.results))
        else:
            self.calls.append(Call(aten.clone.default, (noise,), {}, call.results))


def literal(values: Any, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    if not shape:
        return torch.full((), values, dtype=dtype, device=device)
    return torch.tensor(values, dtype=dtype, device=device).reshape(shape)


def require_strides(tensor: Tensor, strides: list[int]) -> None:
    if strides_of(tensor) != strides:
        raise GraphBreak("calls as_strided on a tensor that has other strides in a kernel")


def dropout(tensor: Tensor, mask: Tensor, rate: float) -> tuple[Tensor, Tensor]:
    return tensor * mask * (0.0 if rate == 1 else 1 / (1 - rate)), mask


def _draw(op: Any, like: list[TensorSpec], args: Any, kwargs: Any) -> Tensor:
    result = op(*(spec.empty() for spec in like), *args, **kwargs)
    return result[-1] if isinstance(result, tuple) else result


@functools.cache
def _tags(op: Any) -> frozenset[str]:
    return frozenset(tag.name for tag in op.tags)


def _is_traceable(tensor: Tensor) -> bool:
    return is_plain(tensor) and not tensor.is_quantized


def _why_not_static(op: Any, args: Sequence[Any]) -> str | None:
    name = op.overloadpacket.__name__
    if op.namespace not in ("aten", "prims"):
        return f"calls the custom operator {op.name()}"
    if name in _FUSED_RNNS:
        return "calls a fused recurrent layer (nn.LSTMCell and nn.GRUCell do compile)"
    if name == "_linalg_check_errors":
        return "calls a solver that checks its result (linalg.solve_ex does not)"
    if name == "is_same_size":
        return "uses forward mode (jvp, jacfwd, hessian), or calls is_same_size"
    if "data_dependent_output" in _tags(op):
        return "reads a tensor's value (.item(), an if on a tensor, an index)"
    if op is aten.index.Tensor:
        dynamic = any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
    else:
        dynamic = "dynamic_output_shape" in _tags(op)
    if dynamic:
        return f"makes a tensor whose shape depends on values ({name})"
    return None
