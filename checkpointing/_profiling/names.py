"""The names by which a step function knows its tensors."""

import collections
import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

_MOST_OBJECTS, _WIDEST = 5000, 256  # a body can reach the whole program


def tensor_names(body: Callable[..., Any]) -> dict[int, str]:
    """The shortest path to each tensor near `body`, by the tensor's id."""
    names: dict[int, str] = {}
    seen: dict[int, object] = {}  # holds each, so that its id stays taken
    queue = collections.deque([("", body)])
    while queue and len(seen) < _MOST_OBJECTS:
        path, item = queue.popleft()
        if id(item) not in seen:
            seen[id(item)] = item
            if isinstance(item, Tensor):
                names[id(item)] = path.lstrip(".")
            else:
                queue.extend(itertools.islice(_parts(path, item), _WIDEST))
    return names


def _parts(path: str, item: Any) -> Iterator[tuple[str, Any]]:
    if inspect.ismethod(item):
        yield from (("self", item.__self__), ("", item.__func__))
    elif inspect.isfunction(item):
        yield from _variables(item)
    elif isinstance(item, functools.partial):
        with contextlib.suppress(TypeError, ValueError):  # a builtin has no signature
            yield from zip(inspect.signature(item.func).parameters, item.args)
        yield from (*item.keywords.items(), ("", item.func))
    elif isinstance(item, Mapping):
        yield from ((f"{path}[{key!r}]", value) for key, value in item.items())
    elif isinstance(item, (list, tuple)):
        yield from ((f"{path}[{index}]", value) for index, value in enumerate(item))
    elif not (inspect.ismodule(item) or inspect.isclass(item)):
        if isinstance(item, nn.Module):
            members = (*item.named_parameters(recurse=False), *item.named_children())
            yield from ((f"{path}.{name}", member) for name, member in members)
        yield from ((f"{path}.{k}", v) for k, v in getattr(item, "__dict__", {}).items())


def _variables(function: Any) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # not yet assigned
            yield name, cell.cell_contents
    yield from zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1])
    yield from (function.__kwdefaults__ or {}).items()
    module = function.__globals__
    yield from ((name, module[name]) for name in _mentioned(code) if name in module)


def _mentioned(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _mentioned(inner)
