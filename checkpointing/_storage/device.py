"""States that stay on their device, whole or in part."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .interface import Held
from .layout import duplicate


class DeviceTier:
    in_flight = 0

    def put(self, tensors: Sequence[Tensor]) -> Held:
        return _OnDevice(tensors)

    def offloads(self, tensor: Tensor) -> bool:
        return False

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


def put_by_device(
    tensors: Sequence[Tensor],
    offloads: Callable[[Tensor], bool],
    offload: Callable[[torch.device, list[Tensor]], Held],
) -> Held:
    """Hand the tensors that leave to `offload`, a device at a time, and keep the rest in place."""
    if not any(map(offloads, tensors)):
        return _OnDevice(tensors)
    places = [tensor.device if offloads(tensor) else None for tensor in tensors]
    parts: dict[torch.device | None, Held] = {}
    for place in dict.fromkeys(places):
        group = [tensor for tensor, its_place in zip(tensors, places) if its_place == place]
        parts[place] = _OnDevice(group) if place is None else offload(place, group)
    return _Scattered(places, parts)


class _OnDevice:
    __slots__ = ("__weakref__", "_tensors")

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = [duplicate(tensor) for tensor in tensors]

    def prefetch(self, *, together: bool = False) -> None:
        pass

    def get(self) -> list[Tensor]:
        return [duplicate(tensor) for tensor in self._tensors]


class _Scattered:
    def __init__(
        self, places: list[torch.device | None], parts: dict[torch.device | None, Held]
    ) -> None:
        self._places = places
        self._parts = parts

    def prefetch(self, *, together: bool = False) -> None:
        for part in self._parts.values():
            part.prefetch(together=together)

    def get(self) -> list[Tensor]:
        groups = {place: iter(part.get()) for place, part in self._parts.items()}
        return [next(groups[place]) for place in self._places]
