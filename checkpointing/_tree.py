"""Takes nested state apart into tensors and a structure, and puts it together again.

Tuples, lists and dicts are opened directly. Any other object is opened the way `copy` opens it,
through `__reduce_ex__`, which keeps a deque's `maxlen`, a dataclass's frozen fields and a cache
object's layers. dm-tree defines the leaf order that `GradientCheckpointBlock` promises.
"""

import collections
import enum
import numbers
import random
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import tree
from torch import Tensor

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_ATOMS = (
    *(numbers.Number, enum.Enum, type, range, slice, frozenset, types.ModuleType),
    *(types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(torch.Size, torch.dtype, torch.device, torch.Generator, random.Random),
)


class Structure(NamedTuple):
    """A nest without its tensors. It shares nothing mutable with the nest that it describes."""

    kind: str  # tensor, value, again, tuple, list, dict or object
    detail: Any  # a tensor's index, the value, a container's number, a dict's keys, a type
    children: tuple["Structure", ...] = ()

    def build(self, tensors: Sequence[Any]) -> Any:
        return _build(self, tensors, {}, [])

    def leaves(self, path: str) -> Iterator[tuple[str, "Structure"]]:
        """Each tensor and value with its path, which is written as a user would index it."""
        if not self.children:
            yield path, self
        elif self.kind == "object":
            yield from _object_leaves(self, path)
        else:
            keys = self.detail if self.kind == "dict" else range(len(self.children))
            for key, child in zip(keys, self.children):
                yield from child.leaves(f"{path}[{key!r}]")

    def places(self) -> list[int]:
        """The index of the tensor at each place that holds one. A shared tensor recurs."""
        if self.kind == "tensor":
            return [self.detail]
        return [index for child in self.children for index in child.places()]

    def path(self, root: str, index: int) -> str:
        """Where the tensor with that index sits."""
        return next(path for path, leaf in self.leaves(root) if leaf[:2] == ("tensor", index))


class Nest(NamedTuple):
    """A nest taken apart."""

    tensors: list[Tensor]
    structure: Structure
    originals: dict[int, Any]  # its mutable parts that hold no tensor, by the id of their structure

    def with_tensors(self, tensors: Sequence[Any]) -> Any:
        """The nest around other tensors. Parts that hold none stay the caller's own objects."""
        return _build(self.structure, tensors, self.originals, [])

    def into(self, containers: dict[int, Any], tensors: Sequence[Any]) -> Any:
        """`with_tensors`, refilling `containers`. Their keys are indices into `containers_of`."""
        return _build(self.structure, tensors, self.originals, _Refilling(containers))


def flatten(
    nest: Any, *, share: bool = True, lift: Callable[[Any], Any] = lambda value: value
) -> Nest:
    """Takes `nest` apart. With `share`, a tensor or container that occurs twice is listed once.

    `lift` may turn a Python value into a tensor.
    """
    opener = _Opener(share, lift)
    structure = opener.open(nest)
    return Nest(opener.tensors, structure, opener.originals)


def containers_of(nest: Any) -> list[Any]:
    """The mutable containers of `nest`, in an order that depends only on its structure."""
    opener = _Opener(True, lambda value: value)
    opener.open(nest)
    return opener._held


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


def is_stateful(value: Any) -> bool:
    """Whether `value` is a generator or has a state dict: preserved in place, never copied."""
    if isinstance(value, type):
        return False
    kind = type(value)
    return (
        isinstance(value, (torch.Generator, random.Random))
        or (hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"))
        or any(
            base.__module__.startswith("numpy.random")
            and base.__name__ in ("Generator", "RandomState", "BitGenerator")
            for base in kind.__mro__
        )
    )


def leaves_of(nest: Any) -> list[Any]:
    """All leaves, tensors or not, in dm-tree's order."""
    return list(tree.flatten(nest))


def nest_like(template: Any, leaves: Sequence[Any]) -> Any:
    """The inverse of `leaves_of`."""
    return tree.unflatten_as(template, list(leaves))


class _Opener:
    def __init__(self, share: bool, lift: Callable[[Any], Any]) -> None:
        self.tensors: list[Tensor] = []
        self.originals: dict[int, Any] = {}
        self._share, self._lift = share, lift
        self._met: dict[int, Structure] = {}
        self._held: list[Any] = []  # The finished containers, kept so that no id is reused.
        self._uses = 0

    def open(self, item: Any) -> Structure:
        kind = type(item)
        if kind is tuple:
            return Structure("tuple", None, tuple([self.open(child) for child in item]))
        if kind in SCALARS or isinstance(item, _ATOMS):
            item = self._lift(item)
            if not isinstance(item, Tensor):
                return Structure("value", item)
        if (known := self._met.get(id(item))) is not None:
            self._uses += 1
            return known
        if isinstance(item, Tensor):
            structure = Structure("tensor", len(self.tensors))
            self.tensors.append(item)
            self._uses += 1
            if self._share:
                self._met[id(item)] = structure
            return structure
        return self._open_container(item)

    def _open_container(self, item: Any) -> Structure:
        uses = self._uses
        self._met[id(item)] = opaque = Structure("value", item)  # An item that contains itself.
        if type(item) is list:
            structure = Structure("list", None, tuple([self.open(child) for child in item]))
        elif type(item) is dict:
            structure = Structure("dict", tuple(item), tuple([self.open(v) for v in item.values()]))
        elif (parts := _reduce(item)) is not None:
            lift, self._lift = self._lift, self._lift if tree.is_nested(item) else lambda v: v
            structure = Structure("object", type(item), tuple([self.open(p) for p in parts]))
            self._lift = lift
        else:
            del self._met[id(item)]
            return opaque
        if self._share:
            self._met[id(item)] = Structure("again", len(self._held))
        else:
            del self._met[id(item)]
        self._held.append(item)
        if uses == self._uses:
            self.originals[id(structure)] = item
        return structure


def _reduce(item: Any) -> tuple[Any, ...] | None:
    """How to make `item`: maker, arguments, attributes, elements, entries. None if it is opaque."""
    if type(item) is object or is_stateful(item):
        return None
    try:
        recipe = item.__reduce_ex__(4)
    except Exception:  # files, locks and generators refuse, each in its own way
        return None
    if isinstance(recipe, str):
        return None
    make, arguments, attributes, elements, entries = (*recipe, None, None, None)[:5]
    return make, arguments, attributes, tuple(elements or ()), dict(entries or ())


def _remake(make: Any, arguments: Any, attributes: Any, elements: Any, entries: Any) -> Any:
    item = make(*arguments)
    if attributes is not None and hasattr(type(item), "__setstate__"):
        item.__setstate__(attributes)
        if hasattr(item, "__array_interface__") and hasattr(item, "base"):
            item = item.copy("K")  # a large ndarray would write through to the structure's bytes
    elif attributes is not None:
        for table in attributes if isinstance(attributes, tuple) else (attributes,):
            for name, value in (table or {}).items():
                object.__setattr__(item, name, value)
    for element in elements:
        item.append(element)
    for key, value in entries.items():
        item[key] = value
    return item


def _build(
    at: Structure, tensors: Sequence[Any], originals: dict[int, Any], made: list[Any]
) -> Any:
    kind, detail, children = at
    if kind == "tensor":
        return tensors[detail]
    if kind == "value":
        return detail
    if kind == "again":
        return made[detail]
    parts = [_build(child, tensors, originals, made) for child in children]
    if kind == "tuple":
        return tuple(parts)
    if id(at) in originals:
        made.append(originals[id(at)])
    elif kind == "object":
        made.append(_remake(*parts))
    else:
        made.append(parts if kind == "list" else dict(zip(detail, parts)))
    return made[-1]


class _Refilling(list[Any]):
    """The containers that `_build` has made, some of them exchanged for older ones."""

    def __init__(self, older: dict[int, Any]) -> None:
        self._older = older

    def append(self, item: Any) -> None:
        super().append(_refill(self._older.get(len(self), item), item))


def _refill(old: Any, new: Any) -> Any:
    """`old` with the contents of `new`; or `new`, where there is no way to put them in."""
    if old is new or type(old) is not type(new):
        return new
    before, after = flatten(old), flatten(new)
    if [*map(id, before.tensors)] == [*map(id, after.tensors)] and before[1] == after[1]:
        return old
    _, _, attributes, elements, entries = _reduce(new) or (None,) * 5
    if isinstance(old, (list, collections.deque, dict)):
        old.clear()
    elif isinstance(old, (tuple, set)) or attributes is None:
        return new
    if not hasattr(type(old), "__setstate__"):
        getattr(old, "__dict__", {}).clear()
    return _remake(lambda: old, (), attributes, elements, new if isinstance(new, dict) else entries)


def _object_leaves(at: Structure, path: str) -> Iterator[tuple[str, Structure]]:
    _, arguments, attributes, elements, entries = at.children
    yield path, Structure("value", at.detail)
    names = getattr(at.detail, "_fields", None)
    if names and len(arguments.children) == len(names) + 1:
        for name, child in zip(names, arguments.children[1:]):
            yield from child.leaves(f"{path}.{name}")
    else:
        for child in arguments.children:
            yield from child.leaves(path)
    if attributes.kind == "dict":
        for name, child in zip(attributes.detail, attributes.children):
            yield from child.leaves(f"{path}.{name}")
    else:
        yield from attributes.leaves(path)
    yield from elements.leaves(path)
    yield from entries.leaves(path)
