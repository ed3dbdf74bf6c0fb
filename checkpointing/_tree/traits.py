"""What Python has added to a tensor, and an alias or a copy of it would lack."""

from typing import Any

from torch import Tensor, nn

from .._torch.objects import dispatches_in_python
from .kinds import SCALARS


class Traits:
    """The class and the attributes of one tensor, as they are when this is made.

    It leaves out the `linked_tensors`, which are part of the nest.
    """

    __slots__ = ("attributes", "kind")

    def __init__(self, tensor: Tensor) -> None:
        self.kind, self.attributes = type(tensor), dict(vars(tensor))
        # A wrapper's inner tensors are its values, which a copy has already.
        if dispatches_in_python(self.kind) or not isinstance(tensor, nn.Parameter):
            items = self.attributes.items()
            self.attributes = {name: item for name, item in items if not isinstance(item, Tensor)}

    def give_to(self, tensor: Any) -> None:
        if not isinstance(tensor, Tensor):
            return
        if dispatches_in_python(self.kind):  # The wrapper has described its own inner tensors.
            for name, item in self.attributes.items():
                vars(tensor).setdefault(name, item)
            return
        if type(tensor) is Tensor:
            tensor.__class__ = self.kind
        vars(tensor).update(self.attributes)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Traits)
            and self.kind is other.kind
            and self.attributes.keys() == other.attributes.keys()
            and all(_same(item, other.attributes[name]) for name, item in self.attributes.items())
        )

    def __hash__(self) -> int:
        return hash(self.kind)


def traits_of(tensor: Tensor) -> Traits | None:
    """None for an ordinary tensor without attributes."""
    return None if type(tensor) is Tensor and not vars(tensor) else Traits(tensor)


def linked_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """The tensors among its attributes that count as state. A weight's stay where they are."""
    if not vars(tensor) or dispatches_in_python(type(tensor)) or isinstance(tensor, nn.Parameter):
        return {}
    return {name: item for name, item in vars(tensor).items() if isinstance(item, Tensor)}


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in SCALARS and one == other)
