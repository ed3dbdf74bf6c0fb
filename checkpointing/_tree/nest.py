"""Takes a nest apart. dm-tree defines the leaf order that `GradientCheckpointBlock` promises."""

import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tree
from torch import Tensor

from .._errors import CheckpointError
from .kinds import ATOMS, SCALARS, recipe_of
from .structure import Part, Structure
from .traits import linked_tensors, traits_of

_END = object()
_ONLY_TENSORS = frozenset({Tensor})


class Nest(NamedTuple):
    """A nest taken apart."""

    tensors: list[Tensor]
    structure: Structure
    originals: dict[int, Any]  # Its mutable containers that hold no tensor, by their number.

    def with_tensors(self, tensors: Sequence[Any]) -> Any:
        """The nest around other tensors. Parts that hold none stay the caller's own objects."""
        return self.structure.build(tensors, self.originals)

    def holding(self, ids: Container[int]) -> "Nest":
        """The same nest, in which the tensors with those ids are values, which stay the same."""
        tensors = [tensor for tensor in self.tensors if id(tensor) not in ids]
        if len(tensors) == len(self.tensors):
            return self
        indices, parts = {id(t): i for i, t in enumerate(tensors)}, list(self.structure.parts)
        for number, part in enumerate(parts):
            if part.kind == "tensor":
                index = indices.get(id(tensor := self.tensors[part.detail]))
                parts[number] = (
                    Part("value", tensor) if index is None else part._replace(detail=index)
                )
        return Nest(tensors, Structure(tuple(parts)), self.originals)

    def into(self, containers: Mapping[int, Any], tensors: Sequence[Any]) -> Any:
        """Like `with_tensors`, but refills `containers`, which are keyed by their number."""
        return self.structure.build(tensors, self.originals, containers)


@dataclass(slots=True)
class _Open:
    """A container whose children are being listed."""

    item: Any
    children: Iterator[Any]
    number: int | None  # A tuple has none.
    uses: int  # The number of places that held a tensor when it was opened.
    oldest: int  # The lowest number of a container that its children point back to.
    lifts: bool


def flatten(
    nest: Any,
    *,
    share: bool = True,
    open_modules: bool = True,
    lift: Callable[[Any], Any] | None = None,
    containers: list[Any] | None = None,
) -> Nest:
    """Takes `nest` apart. With `share`, a tensor or container that occurs twice is listed once,
    and the structure has each tensor's class and attributes.

    `lift` may turn a Python value into a tensor. An empty list given as `containers` is filled with
    the mutable containers, in the order of their numbers.
    """
    if _is_flat(nest) and (type(nest) is Tensor or len(set(map(id, nest))) == len(nest)):
        is_lone = type(nest) is Tensor
        return Nest([nest] if is_lone else list(nest), _flat(None if is_lone else len(nest)), {})
    tensors: list[Tensor] = []
    parts: list[Part] = []
    originals: dict[int, Any] = {}
    held = [] if containers is None else containers  # This also keeps their ids from being reused.
    met: dict[int, Part] = {}
    unfinished: set[int] = set()
    uses, stack = 0, [_Open(None, iter([nest]), None, 0, 0, lift is not None)]
    while stack:
        top = stack[-1]
        if (item := next(top.children, _END)) is _END:
            stack.pop()
            if stack:
                stack[-1].oldest = min(stack[-1].oldest, top.oldest)
            if top.number is not None:
                unfinished.remove(top.number)
                if not share:
                    del met[id(top.item)]
                if top.uses == uses and top.oldest >= top.number:
                    last = len(held) if top.oldest == top.number else top.number + 1
                    originals.update(enumerate(held[top.number : last], top.number))
            continue
        kind = type(item)
        if not isinstance(item, Tensor) and (kind in SCALARS or isinstance(item, ATOMS)):
            item = lift(item) if lift is not None and top.lifts else item
            if not isinstance(item, Tensor):
                parts.append(Part("value", item))
                continue
        if (part := met.get(id(item))) is not None:
            if part.kind == "again" and part.detail in unfinished:
                _check_cycle(held[part.detail], stack)
                top.oldest = min(top.oldest, part.detail)
            else:
                uses += part.kind == "tensor" or part.detail not in originals
        elif isinstance(item, Tensor):
            part = Part("tensor", len(tensors), 0, traits_of(item) if share else None)
            uses += 1
            tensors.append(item)
            if share:
                met[id(item)] = part
            if part.traits is not None and (linked := linked_tensors(item)):
                part = Part("linked", tuple(linked), 1 + len(linked))
                members = iter([item, *linked.values()])
                stack.append(_Open(item, members, None, uses, len(held), False))
        elif (opened := _open(item, open_modules and share)) is None:
            part = Part("value", item)
        else:
            part, children = opened
            number = None if kind is tuple else len(held)
            lifts = top.lifts and (part.kind != "object" or tree.is_nested(item))
            if number is not None:
                met[id(item)] = Part("again", number)
                unfinished.add(number)
                held.append(item)
            stack.append(_Open(item, iter(children), number, uses, len(held), lifts))
        parts.append(part)
    return Nest(tensors, Structure(tuple(parts)), originals)


def _is_flat(nest: Any) -> bool:
    """Whether it is an ordinary tensor or a tuple of those, as most states are."""
    if type(nest) is Tensor:
        return not nest.__dict__
    return (
        type(nest) is tuple
        and _ONLY_TENSORS.issuperset(map(type, nest))
        and not any(map(vars, nest))
    )


@functools.lru_cache(64)
def _flat(length: int | None) -> Structure:
    """The structure of a tuple of that many tensors. None stands for a tensor alone."""
    if length is None:
        return Structure((Part("tensor", 0),))
    return Structure((Part("tuple", None, length), *(Part("tensor", i) for i in range(length))))


def _open(item: Any, open_modules: bool) -> tuple[Part, Sequence[Any]] | None:
    kind = type(item)
    if kind is tuple or kind is list:
        return Part(kind.__name__, None, len(item)), item
    if kind is dict:
        return Part("dict", tuple(item), len(item)), list(item.values())
    recipe = recipe_of(item, open_modules=open_modules)
    return None if recipe is None else (Part("object", kind, len(recipe)), recipe)


def _check_cycle(target: Any, stack: list[_Open]) -> None:
    """An object whose constructor takes its contents cannot be made before those contents."""
    if isinstance(target, (tuple, set)) and any(frame.item is target for frame in stack):
        raise CheckpointError(
            f"a {type(target).__name__} in the state contains an object that points back to it, so "
            "it cannot be copied. Use a list, a dict or a dataclass in its place."
        )


def tensors_in(nest: Any) -> list[Tensor]:
    """The tensor at each place of `nest`. This is quicker than `flatten`, for use in every step."""
    if _is_flat(nest):
        return [nest] if type(nest) is Tensor else list(nest)
    tensors, pending, met = [], [nest], {}
    for item in pending:
        kind = type(item)
        if kind is Tensor and not item.__dict__:
            tensors.append(item)
        elif kind is tuple:
            pending += item
        elif kind in SCALARS:
            continue
        elif isinstance(item, Tensor):
            tensors.append(item)
            if id(item) not in met:
                met[id(item)] = item
                pending += linked_tensors(item).values()
        elif not (
            id(item) in met or isinstance(item, ATOMS) or hasattr(kind, "__array_interface__")
        ):
            met[id(item)] = item
            pending += opened[1] if (opened := _open(item, True)) else ()
    return tensors


def relocated(items: dict[int, Any], old: list[int], new: list[int]) -> dict[int, Any]:
    """Re-keys gradients or lists from the tensor indices of one flattening to those of another.

    `old` and `new` are the `Structure.places` of two flattenings of the same state. They differ if
    two places hold one tensor in one of them, and a tensor and its alias in the other.
    """
    if old == new:
        return items
    indices = dict(zip(old, new))
    moved: dict[int, Any] = {}
    for index, item in items.items():
        if (target := indices.get(index)) is not None:
            moved[target] = moved[target] + item if target in moved else item
    return moved


def leaves_of(nest: Any) -> list[Any]:
    """All leaves, tensors or not, in dm-tree's order."""
    return list(tree.flatten(nest))


def nest_like(template: Any, leaves: Sequence[Any]) -> Any:
    """The inverse of `leaves_of`."""
    return tree.unflatten_as(template, list(leaves))
