"""The keyword options that all loops share: their types, checks and defaults."""

import importlib.util
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

from torch import Tensor

from .._loop.loop import Settings
from .._sizes import parse_bytes
from .._storage import open_tier
from .._tree import is_stateful


class CommonOptions(TypedDict, total=False):
    checkpoints: int | None
    memory_budget: int | float | str | None
    offload: Literal["cpu", "disk"] | os.PathLike[str] | None
    preserve: Iterable[Any]
    verify: bool
    static: bool
    compile: bool | Literal["cuda-graphs"]
    progress: bool


class Options(CommonOptions, total=False):
    block_size: int | None


_FROM_PYTORCH = {
    "use_reentrant": "Leave it out: there is one mode here, and the call is checkpoint(fn)(x).",
    "preserve_rng_state": "Leave it out: random generators are always restored.",
    "determinism_check": "Leave it out, or give verify=False to turn the check off.",
    "context_fn": "Leave it out: autocast and the modes around the call are entered again.",
    "early_stop": "Leave it out: the function is always replayed to its end.",
    "debug": "Leave it out: every replay is verified.",
}


def settings_of(options: Mapping[str, Any]) -> Settings:
    given = dict(options)
    for name in given.keys() - Options.__annotations__.keys():
        if name in _FROM_PYTORCH:
            raise TypeError(f"{name} is an option of torch.utils.checkpoint. {_FROM_PYTORCH[name]}")
        raise TypeError(f"unknown option {name!r}; the options are {', '.join(vars(Settings()))}")
    for name, least in (("block_size", 0), ("checkpoints", 1)):
        if given.get(name) is not None:
            given[name] = count(given[name], name, least)
    if given.get("memory_budget") is not None:
        given["memory_budget"] = parse_bytes(given["memory_budget"], "memory_budget")
        if given.get("checkpoints") is not None:
            raise ValueError("give either checkpoints or memory_budget, not both")
    for name in ("verify", "static", "progress"):
        flag(given.get(name, False), name)
    if not isinstance(mode := given.get("compile", False), bool) and mode != "cuda-graphs":
        error = ValueError if isinstance(mode, str) else TypeError
        raise error(f"compile must be True, False or 'cuda-graphs', not {mode!r}")
    if given.get("progress") and importlib.util.find_spec("tqdm") is None:
        raise ModuleNotFoundError("progress=True needs tqdm: pip install tqdm", name="tqdm")
    given["preserve"] = _preserved(given.get("preserve"))
    open_tier(given.get("offload"))
    return Settings(**given)


def _preserved(items: Any) -> tuple[Any, ...]:
    if items is None:
        return ()
    if is_stateful(items) or isinstance(items, (Tensor, str)) or not isinstance(items, Iterable):
        raise TypeError(f"preserve must be a list, not {type(items).__name__}")
    items = tuple(items)
    for index, item in enumerate(items):
        if not (is_stateful(item) or isinstance(item, Tensor)):
            raise TypeError(
                f"preserve[{index}] must be a generator, a tensor, a module, or have state_dict "
                f"and load_state_dict; it is {type(item).__name__}"
            )
    return items


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def lenient_flag(value: Any, name: str) -> bool:
    """It also takes 0, 1 and NumPy's booleans. Text such as "false" would count as true."""
    return bool(value) if value in (True, False) else flag(value, name)


def integer(value: Any, name: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return number


def count(value: Any, name: str, least: int = 0) -> int:
    if (number := integer(value, name)) < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def require_callable(value: Any, name: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")
