"""Rehearses a step, without lasting effect, and writes down its tensor operations."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._internals.interception import DispatchMode, operator_arguments
from .._internals.objects import set_version, version, without_saved_tensor_hooks
from .._replay import scope
from .._replay.streams import global_streams
from .._tensors import is_plain, may_repeat_elements, strides_of
from .blind_spots import BlindSpots
from .purity import Untraceable

aten = torch.ops.aten

_LARGEST_LITERAL = 4096  # elements
_FUSED_RNNS = ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn")  # their results depend on grad mode
BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)


class Ref(NamedTuple):
    """A tensor of a trace."""

    number: int


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @classmethod
    def dense(cls, tensor: Tensor) -> "Layout":
        """That of a copy, with one choice of strides for the dimensions of size one."""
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
    op: Any
    args: Any
    kwargs: dict[str, Any]
    results: list[Ref | None]


class Draw(NamedTuple):
    """Random numbers that depend on no tensor's values, and so can be drawn ahead."""

    ref: Ref
    layout: Layout
    make: Callable[[], Tensor]


def map_nested(fn: Callable[[Any], Any], item: Any) -> Any:
    if type(item) in (tuple, list):
        return type(item)([map_nested(fn, part) for part in item])
    if type(item) is dict:
        return {key: map_nested(fn, part) for key, part in item.items()}
    return fn(item)


class Trace(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.draws: list[Draw] = []
        self.outside: dict[Ref, Tensor] = {}  # what the step did not make, as first met
        self.written: dict[Ref, bool] = {}  # those of them updated in place; True if counted
        self._refs: dict[int, tuple[weakref.ref[Tensor], Ref]] = {}
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._outside_storages: set[torch.UntypedStorage] = set()
        self._count = 0
        self._undo = contextlib.ExitStack()
        self._raised: list[str] = []  # into the body, which may have caught it

    @contextlib.contextmanager
    def rehearsing(self, *, guarded: bool = True) -> Iterator[None]:
        """Records, and afterwards puts back the random streams and what was written to."""
        torch.clear_autocast_cache()
        with self._undo, scope.entered(scope.Scope(stand_ins=scope.current().stand_ins)):
            # An enclosing `torch.utils.checkpoint` counts what is saved, and recomputes on a read.
            self._undo.enter_context(without_saved_tensor_hooks())
            self._undo.callback(torch.clear_autocast_cache)
            for stream in global_streams():
                self._undo.callback(stream.load, stream.save())
            with self, BlindSpots(self._raised) if guarded else contextlib.nullcontext():
                yield
        if self._raised:
            raise Untraceable(self._raised[0])

    def ref(self, tensor: Tensor) -> Ref:
        held, ref = self._refs.get(id(tensor), (None, None))
        if held is not None and ref is not None and held() is tensor:
            return ref
        _require_plain(tensor)
        if tensor.untyped_storage() in self._made:
            raise Untraceable("makes a tensor in a way that cannot be followed")
        self.outside[ref := self._name(tensor)] = tensor
        self._outside_storages.add(tensor.untyped_storage())
        return ref

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._record(op, args, kwargs or {})
        except Untraceable as obstacle:
            self._raised.append(str(obstacle))
            raise
        except Exception:
            self._raised.append(f"catches an error from {op.overloadpacket.__name__}")
            raise

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is aten.lift_fresh.default:
            return self._literal(args[0])
        named = operator_arguments(op, args, kwargs)
        _require_static(op, named)
        refs = map_nested(lambda a: self.ref(a) if isinstance(a, Tensor) else a, (args, kwargs))
        if "as_strided" in op.name():
            self._pin_strides(args[0])
        updates_statistics = op.overloadpacket in BATCH_NORMS and named["training"][0]
        for name, (value, written) in named.items():
            if written or (updates_statistics and name.startswith("running_")):
                map_nested(self._back_up, value)
            elif name == "generator" and value is not None:
                self._undo.callback(value.set_state, value.get_state())
        result = op(*args, **kwargs)
        results = list(result) if isinstance(result, (tuple, list)) else [result]
        if any(item is not None and not isinstance(item, Tensor) for item in results):
            raise Untraceable(f"takes a Python value from a tensor ({op.overloadpacket.__name__})")
        made = [None if tensor is None else self._result(tensor, args) for tensor in results]
        call = Call(op, refs[0], refs[1], made)
        if _draws(op, named):
            self._draw_ahead(call, args, kwargs, results[-1])
        else:
            self.calls.append(call)
        return result

    def _name(self, tensor: Tensor | None = None) -> Ref:
        self._count += 1
        ref = Ref(self._count)
        if tensor is not None:
            self._refs[id(tensor)] = (weakref.ref(tensor), ref)
        return ref

    def _result(self, tensor: Tensor, args: Sequence[Any]) -> Ref:
        _require_plain(tensor)
        if any(tensor is argument for argument in args):
            return self.ref(tensor)
        storage = tensor.untyped_storage()
        if storage not in self._outside_storages:
            self._made.add(storage)
        return self._name(tensor)

    def _literal(self, tensor: Tensor) -> Tensor:
        """`torch.tensor(...)` in the body: its values are part of the trace."""
        if tensor.numel() > _LARGEST_LITERAL:
            raise Untraceable("makes a large tensor from Python or NumPy data")
        arguments = (tensor.tolist(), tensor.shape, tensor.dtype, tensor.device)
        self.calls.append(Call(literal, arguments, {}, [self._result(tensor, ())]))
        return tensor

    def _pin_strides(self, tensor: Tensor) -> None:
        """Kernels lay their inputs out anew, and the compiler may forget a view's offset."""
        storage = tensor.untyped_storage()
        if storage not in self._made or storage.nbytes() != tensor.nbytes:
            raise Untraceable("calls as_strided on a view or on a tensor that it did not make")
        self.calls.append(Call(require_strides, (self.ref(tensor), strides_of(tensor)), {}, []))

    def _back_up(self, tensor: Tensor | None) -> None:
        if tensor is None or tensor.untyped_storage() in self._made:
            return
        for ref, other in self.outside.items():
            if other.untyped_storage() is tensor.untyped_storage() and ref not in self.written:
                if may_repeat_elements(other):
                    raise Untraceable("updates in place a tensor whose elements share memory")
                self.written[ref] = False
                self._undo.callback(self._restore, ref, other.clone(), version(other))

    def _restore(self, ref: Ref, values: Tensor, count: int) -> None:
        tensor = self.outside[ref]
        self.written[ref] = version(tensor) != count
        tensor.data.copy_(values)
        set_version(tensor, count)

    def _draw_ahead(self, call: Call, args: Any, kwargs: Any, numbers: Tensor) -> None:
        op, tensors = call.op, [a for a in (*args, *kwargs.values()) if isinstance(a, Tensor)]
        name = op.overloadpacket.__name__
        by_shape = name.endswith(("_", "_like")) or op in (
            aten.bernoulli.p,
            aten.native_dropout.default,
        )
        if len(tensors) > by_shape or "out" in kwargs:
            raise Untraceable(f"draws random numbers that depend on a tensor's values ({name})")
        like = [Layout.of(tensor) for tensor in tensors]
        make = functools.partial(_draw, op, like, args[len(like) :], kwargs)
        self.draws.append(Draw(noise := self._name(), Layout.of(torch.empty_like(numbers)), make))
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
        raise Untraceable("calls as_strided on a tensor that has other strides in a kernel")


def dropout(tensor: Tensor, mask: Tensor, rate: float) -> tuple[Tensor, Tensor]:
    return tensor * mask * (0.0 if rate == 1 else 1 / (1 - rate)), mask


def _draw(op: Any, like: list[Layout], args: Any, kwargs: Any) -> Tensor:
    result = op(*(layout.empty() for layout in like), *args, **kwargs)
    return result[-1] if isinstance(result, tuple) else result


@functools.cache
def _tags(op: Any) -> frozenset[str]:
    return frozenset(tag.name for tag in op.tags)


def _draws(op: Any, named: dict[str, tuple[Any, bool]]) -> bool:
    if "nondeterministic_seeded" not in _tags(op):
        return False
    if "attention" in op.name():  # tagged for a dropout that is mostly off
        return bool(named.get("dropout_p", (0.0,))[0])
    return named.get("train", (True,))[0] is not False


def _require_plain(tensor: Tensor) -> None:
    if not is_plain(tensor) or tensor.is_quantized:
        raise Untraceable("uses a sparse, nested, quantised or subclassed tensor")


def _require_static(op: Any, named: dict[str, tuple[Any, bool]]) -> None:
    name = op.overloadpacket.__name__
    if op.namespace not in ("aten", "prims"):
        raise Untraceable(f"calls the custom operator {op.name()}")
    if name in _FUSED_RNNS:
        raise Untraceable("calls a fused recurrent layer (nn.LSTMCell and nn.GRUCell do compile)")
    if name == "_linalg_check_errors":
        raise Untraceable("calls a solver that checks its result (linalg.solve_ex does not)")
    if name == "is_same_size":
        raise Untraceable("uses forward mode (jvp, jacfwd, hessian), or calls is_same_size")
    if "data_dependent_output" in _tags(op):
        raise Untraceable("reads a tensor's value (.item(), an if on a tensor, an index)")
    if op is aten.index.Tensor:
        dynamic = any(
            i is not None and i.dtype in (torch.bool, torch.uint8) for i in named["indices"][0]
        )
    else:
        dynamic = "dynamic_output_shape" in _tags(op)
    if dynamic:
        raise Untraceable(f"makes a tensor whose shape depends on values ({name})")
