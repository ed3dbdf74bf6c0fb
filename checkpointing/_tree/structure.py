"""A nest without its tensors, and how to build the nest from it."""

import collections
import operator
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from .._torch.objects import is_tensor_container
from .kinds import Recipe, is_stateful, recipe_of
from .traits import Traits

CONTAINERS = ("tuple", "list", "dict", "object", "linked")
_UNMADE = object()
_DEFINED_IN_PYTHON = 1 << 9  # This is CPython's flag for a type that was made at run time.
_REFILLABLE = {object, dict, collections.OrderedDict}


class Part(NamedTuple):
    """One place in a nest. Mutable containers are numbered in the order in which they appear.

    | `kind`        | `detail`                                | Children                 |
    | tensor        | Its index among the tensors             |                          |
    | value         | The value                               |                          |
    | again         | The number of a container met before    |                          |
    | tuple, list   | None                                    | The elements             |
    | dict          | The keys                                | The values               |
    | linked        | The names of a tensor's attributes      | It, and those tensors    |
    | object        | The type                                | The fields of a `Recipe` |
    """

    kind: str
    detail: Any
    size: int = 0  # The number of its children.
    traits: Traits | None = None  # A tensor's class and attributes, which `build` passes on.


class Structure(NamedTuple):
    """The parts of a nest, each followed by its children. It shares nothing mutable with it."""

    parts: tuple[Part, ...]

    def build(
        self,
        tensors: Sequence[Any],
        kept: Mapping[int, Any] = {},
        refilled: Mapping[int, Any] = {},
        made: list[Any] | None = None,
    ) -> Any:
        """The nest around `tensors`.

        The other arguments give existing containers by their number. Those in `kept` are used as
        they are, and those in `refilled` are given the new contents. An empty list given as `made`
        is filled with the containers of the result, in the order of their numbers.
        """
        made = [] if made is None else made
        stack: list[tuple[Part, int, list[Any]]] = []
        for part in self.parts:
            kind, item, _, traits = part
            if kind == "tensor":
                item = tensors[item]
                if traits is not None:
                    traits.give_to(item)
            elif kind == "again":
                item = made[item]
            elif kind != "value":
                stack.append((part, len(made), []))
                if kind != "tuple" and kind != "linked":
                    made.append(_begin(kind, kept.get(len(made), refilled.get(len(made)))))
                item = _UNMADE
            while stack:
                part, number, children = stack[-1]
                if item is not _UNMADE:
                    children.append(item)
                if len(children) == 2 and part.kind == "object" and number not in kept:
                    # The object is made before its contents, which may point back to it.
                    made[number] = _shell(refilled.get(number), part.detail, *children)
                if len(children) < part.size:
                    break
                stack.pop()
                if part.kind == "tuple":
                    item = tuple(children)
                elif part.kind == "linked":
                    item = children[0]
                    vars(item).update(zip(part.detail, children[1:]))
                elif number in kept:
                    item = kept[number]
                else:
                    item = made[number] = _fill(made[number], part, children, refilled.get(number))
        return item

    def paths(self, root: str) -> Iterator[tuple[str, Part]]:
        """Each part with its path, which is written as a user would index it."""
        stack: list[Iterator[tuple[str, Any]]] = [iter([(root, None)])]
        for part in self.parts:
            while (place := next(stack[-1], None)) is None:
                stack.pop()
            yield place[0], part
            if part.size:
                stack.append(iter(_child_paths(*place, part)))

    def leaves(self, root: str) -> Iterator[tuple[str, Part]]:
        """Like `paths`, for the tensors and values only."""
        return (pair for pair in self.paths(root) if pair[1].kind not in CONTAINERS)

    def values(self) -> list[Any]:
        """The leaves that are not tensors."""
        return [part.detail for part in self.parts if part.kind == "value"]

    def places(self) -> list[int]:
        """The index of the tensor at each place that holds one. A shared tensor recurs."""
        return [part.detail for part in self.parts if part.kind == "tensor"]

    def path(self, root: str, index: int) -> str:
        """Where the tensor with that index sits."""
        return next(path for path, part in self.paths(root) if part[:2] == ("tensor", index))


def _child_paths(path: str, role: Any, part: Part) -> list[tuple[str, Any]]:
    """The path of each child. `role` says what a child of an object stands for."""
    if part.kind == "object":
        fields = ("", *getattr(part.detail, "_fields", ()))  # The class is the first argument.
        return [(path, role) for role in (None, fields, "attributes", None, None)]
    if part.kind == "linked":
        return [(path, None), *((f"{path}.{name}", None) for name in part.detail)]
    if isinstance(role, tuple):
        names = role if len(role) == part.size else [""] * part.size
        return [(f"{path}.{name}" if name else path, None) for name in names]
    if role == "attributes":  # With slots, the attributes are a tuple of two dicts.
        if part.kind == "dict":
            return [(f"{path}.{name}", None) for name in part.detail]
        return [(path, role)] * part.size
    keys = part.detail if part.kind == "dict" else range(part.size)
    return [(f"{path}[{key!r}]", None) for key in keys]


def _begin(kind: str, existing: Any) -> Any:
    if kind == "object":
        return existing
    container = list if kind == "list" else dict
    return existing if type(existing) is container else container()


def _shell(existing: Any, kind: type, make: Any, arguments: tuple[Any, ...]) -> Any:
    """An object without its contents. `existing` serves, unless the arguments are the contents."""
    if type(existing) is kind and not (issubclass(kind, (tuple, set)) or _updates(existing)):
        recipe = recipe_of(existing, open_modules=True)
        if recipe is not None and _identical(recipe.arguments, arguments):
            return existing
    return make(*arguments)


def _fill(item: Any, part: Part, children: list[Any], existing: Any) -> Any:
    if part.kind == "list":
        item[:] = children
        return item
    if part.kind == "dict":
        item.clear()
        item.update(zip(part.detail, children))
        return item
    recipe = Recipe(*children)
    if type(existing) is not part.detail:
        return _set_contents(item, recipe)
    if _identical(recipe_of(existing, open_modules=True), recipe):
        return existing
    if item is not existing:
        return _take_over(existing, _set_contents(item, recipe))
    if isinstance(item, (list, collections.deque, MutableMapping)):
        item.clear()
    if not hasattr(part.detail, "__setstate__"):
        getattr(item, "__dict__", {}).clear()
    return _set_contents(item, recipe)


def _take_over(existing: Any, new: Any) -> Any:
    """Gives `existing` the contents of a new object of its type. Returns `new` if it cannot."""
    if _updates(existing) or type(existing) is set:
        if getattr(existing, "is_locked", False):
            return new
        if isinstance(existing, (set, collections.Counter)):
            existing.clear()
        else:  # A tensorclass shares its refilled TensorDict with `new`, so it must not be cleared.
            for key in set(existing.keys()).difference(new.keys()):
                existing.pop(key)
        existing.update(new)
        return existing
    native = {kind for kind in type(new).__mro__ if not kind.__flags__ & _DEFINED_IN_PYTHON}
    if not native <= _REFILLABLE or not hasattr(new, "__dict__") or hasattr(new, "__slots__"):
        return new
    if isinstance(existing, dict):
        existing.clear()
        for key, value in new.items():
            existing[key] = value
    vars(existing).clear()
    vars(existing).update(vars(new))
    return existing


def _updates(item: Any) -> bool:
    """Whether `item` is best refilled from a new object of its type, by `update`."""
    is_tensordict = is_tensor_container(type(item)) and is_stateful(item)
    return is_tensordict or isinstance(item, collections.Counter)


def _set_contents(item: Any, recipe: Recipe) -> Any:
    attributes = recipe.attributes
    if attributes is not None and hasattr(type(item), "__setstate__"):
        item.__setstate__(attributes)
        if hasattr(type(item), "__array_interface__") and hasattr(item, "base"):
            item = item.copy("K")  # A large ndarray would write through to the structure's bytes.
    elif attributes is not None:
        for table in attributes if isinstance(attributes, tuple) else (attributes,):
            for name, value in (table or {}).items():
                getattr(item, "__dict__", {}).pop(name, None)  # This keeps the original's order.
                object.__setattr__(item, name, value)
    for element in recipe.elements:
        item.append(element)
    for key, value in recipe.entries.items():
        item[key] = value
    return item


def _identical(one: Any, other: Any) -> bool:
    """Whether two recipes, or two parts of recipes, are made of the same objects."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_identical, one, other))
    if isinstance(one, dict):
        return list(one) == list(other) and all(map(operator.is_, one.values(), other.values()))
    return isinstance(one, (int, float, str, bytes)) and one == other
