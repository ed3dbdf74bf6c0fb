"""What a step can do to tensors without the dispatcher, and so a trace, seeing it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .purity import Untraceable

# Constructors switch dispatch modes off while they turn the elements of a list into numbers.
_CONVERSIONS = frozenset({"__float__", "__int__", "__index__", "__bool__", "__complex__"})
_TAKE_LISTS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new"})
_INDEXING = frozenset({"__getitem__", "__setitem__"})
_READS = "reads a tensor's value ({})"


class BlindSpots(TorchFunctionMode):
    """Refuses those calls before they have an effect, and lists the reasons in `raised`."""

    def __init__(self, raised: list[str]) -> None:
        super().__init__()
        self._raised = raised

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (obstacle := _obstacle(func, args, kwargs)) is not None:
            self._raised.append(obstacle)
            raise Untraceable(obstacle)
        return func(*args, **kwargs)


def _obstacle(func: Any, args: Any, kwargs: Any) -> str | None:
    name = getattr(func, "__name__", "")
    if name in _CONVERSIONS:
        return _READS.format("as a Python number, an index or the test of an if")
    if name in _TAKE_LISTS and _lists_a_tensor(*args, *kwargs.values()):
        return _READS.format("to make a tensor from a list: use torch.stack")
    if name in _INDEXING and _lists_a_tensor(*_indices(args[1])):
        return _READS.format("in a list of indices: use torch.stack")
    if name == "tensor_split" and _lists_a_tensor([*args[1:], *kwargs.values()]):
        return _READS.format("tensor_split")
    if name == "__set__" and (attribute := func.__self__.__name__) in ("data", "grad"):
        return f"assigns to a tensor's .{attribute}"
    return None


def _indices(key: Any) -> tuple[Any, ...]:
    return key if type(key) is tuple else (key,)


def _lists_a_tensor(*items: Any) -> bool:
    parts = [part for item in items if isinstance(item, (list, tuple)) for part in item]
    return bool(parts) and (any(isinstance(p, Tensor) for p in parts) or _lists_a_tensor(*parts))
