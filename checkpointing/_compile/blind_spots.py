"""The calls that read or change a tensor without the dispatcher, which the tracer would miss.

Where such a call can do without the value, it is rewritten. Any other is a graph break.
"""

import contextlib
import sys
import traceback
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch.compiler import argument_checks
from .._tree.objects import is_library
from .graph_break import GraphBreak, Remedy
from .indexing import Gathered, as_key, gather, has_counter, is_tensor_counter, scatter
from .symbols import Symbol, call_with_symbols, from_list, symbols_in, with_values

# Constructors switch dispatch modes off while they turn the elements of a list into numbers.
_CONVERSIONS = frozenset({"__float__", "__int__", "__index__", "__bool__", "__complex__"})
_TAKE_LISTS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new"})
_INDEXING = frozenset({"__getitem__", "__setitem__"})


class Trace(Protocol):
    """What `BlindSpots` needs of the tracer, which documents each of these."""

    is_forked: bool
    gathered: Gathered

    def note(self, graph_break: GraphBreak) -> None: ...
    def require(self, tensor: Tensor, value: int) -> None: ...
    def refuse_handlers(self, what: str) -> None: ...
    def paused(self) -> contextlib.AbstractContextManager[Any]: ...


class BlindSpots(TorchFunctionMode):
    """Serves one tracer. In a forked step, it also skips the calls that cannot be undone."""

    def __init__(self, tracer: Trace) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, note = kwargs or {}, getattr(func, "__name__", ""), self._tracer.note
        if name == "__bool__" and is_validating(args[0]):
            return func(*args)  # The tracer sees that read, and makes a check of it.
        if (read := _how_it_reads_values(name, args, kwargs)) is not None:
            note(GraphBreak(f"reads a tensor's value {read[0]}", read[1]))
        elif name in _INDEXING and has_counter(as_key(args[1])):
            return self._index(func, *args)
        elif name == "one_hot":
            return self._one_hot(func, *args, **kwargs)
        elif name == "__set__" and (attribute := func.__self__.__name__) in ("data", "grad"):
            note(GraphBreak(f"assigns to a tensor's .{attribute}", Remedy.OUT_OF_PLACE))
            if self._tracer.is_forked:
                return None
        elif name == "__get__" and _name_of(func.__self__) == "__cuda_array_interface__":
            note(GraphBreak("hands a tensor to another library's kernel"))
        if name in _TAKE_LISTS and symbols_in(args):
            return from_list(func, args, kwargs)
        if any(type(argument) is Symbol for argument in (*args, *kwargs.values())):
            return call_with_symbols(func, args, kwargs)
        return func(*args, **kwargs)

    def _index(self, func: Any, tensor: Tensor, key: Any, *value: Any) -> Any:
        key, gathered = as_key(key), self._tracer.gathered
        self._tracer.refuse_handlers("an index")
        if not self._tracer.is_forked:  # A real step must get the view.
            with self._tracer.paused():
                key = tuple([int(entry) if is_tensor_counter(entry) else entry for entry in key])
            return func(tensor, key, *value)
        if value:
            gathered.note_assignment(tensor, key, *value)
            return scatter(tensor, key, *value)
        gathered.add(copy := gather(tensor, key), tensor, key)
        return copy

    def _one_hot(self, func: Any, input: Tensor, num_classes: int = -1) -> Tensor:
        classes = with_values(num_classes, "as an argument of one_hot")
        if classes <= 0 or input.dtype != torch.int64:
            return func(input, classes)
        is_valid = (input >= 0) & (input < classes)
        with self._tracer.paused():
            func(input, classes)  # This raises what the plain loop raises in this step.
        self._tracer.require(is_valid, True)
        return (
            (input.unsqueeze(-1) == torch.arange(classes, device=input.device)).long().contiguous()
        )


def is_validating(read: Tensor) -> bool:
    """Whether PyTorch reads that tensor to check its own arguments, with no user code between."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code in argument_checks():
            return read.dtype == torch.bool
        if not is_library(frame.f_globals.get("__name__")):
            break
    return False


def _name_of(descriptor: Any) -> str:
    return getattr(getattr(descriptor, "fget", descriptor), "__name__", "")


def _how_it_reads_values(name: str, args: Any, kwargs: Any) -> tuple[str, Remedy] | None:
    if name in _CONVERSIONS:
        return "as a Python number or as the test of an if", Remedy.WHERE
    if name in _TAKE_LISTS and _lists_a_tensor(*args, *kwargs.values()):
        return "to make a tensor from a list", Remedy.STACK
    if name in _INDEXING and _lists_a_tensor(*as_key(args[1])):
        return "in a list of indices", Remedy.STACK
    if name == "tensor_split" and _lists_a_tensor([*args[1:], *kwargs.values()]):
        return "in tensor_split", Remedy.MASK
    return None


def _lists_a_tensor(*items: Any) -> bool:
    parts = [part for item in items if isinstance(item, (list, tuple)) for part in item]
    return bool(parts) and (any(isinstance(p, Tensor) for p in parts) or _lists_a_tensor(*parts))
