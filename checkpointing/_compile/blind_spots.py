"""The calls that read or change a tensor without the dispatcher, which the tracer would miss."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .graph_break import GraphBreak

# Constructors switch dispatch modes off while they turn the elements of a list into numbers.
_CONVERSIONS = frozenset({"__float__", "__int__", "__index__", "__bool__", "__complex__"})
_TAKE_LISTS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new"})
_INDEXING = frozenset({"__getitem__", "__setitem__"})


class BlindSpots(TorchFunctionMode):
    """Reports those calls to `note`. With `forked`, it also skips those that cannot be undone."""

    def __init__(self, note: Callable[[GraphBreak], None], *, forked: bool) -> None:
        super().__init__()
        self._note, self._forked = note, forked

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__set__" and (attribute := func.__self__.__name__) in ("data", "grad"):
            self._note(GraphBreak(f"assigns to a tensor's .{attribute}"))
            if self._forked:
                return None
        elif name == "__get__" and _name_of(func.__self__) == "__cuda_array_interface__":
            self._note(GraphBreak("hands a tensor to another library's kernel"))
        elif (how := _how_it_reads_values(name, args, kwargs)) is not None:
            self._note(GraphBreak(f"reads a tensor's value ({how})"))
        return func(*args, **kwargs)


def _name_of(descriptor: Any) -> str:
    return getattr(getattr(descriptor, "fget", descriptor), "__name__", "")


def _how_it_reads_values(name: str, args: Any, kwargs: Any) -> str | None:
    if name in _CONVERSIONS:
        return "as a Python number, an index or the test of an if"
    if name in _TAKE_LISTS and _lists_a_tensor(*args, *kwargs.values()):
        return "to make a tensor from a list: use torch.stack"
    if name in _INDEXING and _lists_a_tensor(*_indices(args[1])):
        return "in a list of indices: use torch.stack"
    if name == "tensor_split" and _lists_a_tensor([*args[1:], *kwargs.values()]):
        return "tensor_split"
    return None


def _indices(key: Any) -> tuple[Any, ...]:
    return key if type(key) is tuple else (key,)


def _lists_a_tensor(*items: Any) -> bool:
    parts = [part for item in items if isinstance(item, (list, tuple)) for part in item]
    return bool(parts) and (any(isinstance(p, Tensor) for p in parts) or _lists_a_tensor(*parts))
