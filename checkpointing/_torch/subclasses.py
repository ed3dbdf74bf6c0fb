"""Tensor subclasses that wrap other tensors, and have told the compiler how to take them apart."""

from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor


def inner_tensors(wrapper: Any) -> dict[str, Tensor]:
    if not (hasattr(wrapper, "__tensor_flatten__") and hasattr(wrapper, "__tensor_unflatten__")):
        return {}
    parts = {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}
    return {name: part for name, part in parts.items() if isinstance(part, Tensor)}


class Shell:
    """All of a wrapper except the inner tensors that are `missing`."""

    def __init__(self, wrapper: Any, missing: Container[str]) -> None:
        names, self._context = wrapper.__tensor_flatten__()
        self._rest = {name: getattr(wrapper, name) for name in names if name not in missing}
        self.attributes = {
            name: item
            for name, item in vars(wrapper).items()
            if not any(item is getattr(wrapper, inner) for inner in names)
        }
        self._kind, self.shape, self._strides = type(wrapper), wrapper.shape, wrapper.stride()

    def around(self, parts: Mapping[str, Tensor]) -> Tensor:
        inner = {**self._rest, **parts}
        wrapper = self._kind.__tensor_unflatten__(inner, self._context, self.shape, self._strides)
        for name, item in self.attributes.items():
            vars(wrapper).setdefault(name, item)
        return wrapper
