"""What it takes to run a function again from inside a node, and have it save the same tensors."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .functorch import outside_transforms
from .graph import Node
from .modes import Hooks
from .objects import is_under_torch_func
from .patching import Patch, Undo

T = TypeVar("T")

_native: Any = torch._C
_LEGACY_VMAP = _native.DispatchKeySet(_native._dispatch_key_parse("VmapMode"))


def _install_first_match(undo: Undo) -> None:
    undo.callback(_native._dynamo.eval_frame._set_lru_cache, True)
    _native._dynamo.eval_frame._set_lru_cache(False)


# Dynamo tries its latest graph first, which may be a dynamic one that it has compiled meanwhile.
_first_match = Patch(_install_first_match)


def call_saving_alike(
    hooks: Hooks, fn: Callable[..., T], args: Any, kwargs: Any, *, may_be_compiled: bool
) -> T:
    """Calls `fn` under saved-tensor hooks, and keeps the compilers from switching graphs."""
    was_optimising, user = _native._get_graph_executor_optimize(), object()
    has_dynamo = may_be_compiled and "torch._dynamo" in sys.modules
    _native._autograd._push_saved_tensors_default_hooks(*hooks)
    try:
        _native._set_graph_executor_optimize(False)
        if has_dynamo:
            _first_match.acquire(user)
        return fn(*args, **kwargs)
    finally:
        _native._autograd._pop_saved_tensors_default_hooks()
        _native._set_graph_executor_optimize(was_optimising)
        if has_dynamo:
            _first_match.release(user)


def call_as_a_forward_pass(call: Callable[[], T]) -> T:
    """A backward may be batched or in inference mode, and has grad disabled."""
    with (
        outside_transforms() if is_under_torch_func() else contextlib.nullcontext(),
        _native._ExcludeDispatchKeyGuard(_LEGACY_VMAP),
        _native._InferenceMode(False),
    ):
        return call()


def running_node() -> Node | None:
    return _native._current_autograd_node()


def saved_workspaces(node: Node) -> list[Any]:
    """What the pack hook has made of the results of an operator that may leave them unwritten."""
    slots = [getattr(node, name) for name in _workspace_names(type(node))]  # type: ignore[arg-type]
    return [slot.data for slot in slots if slot is not None]


@functools.cache
def _workspace_names(kind: type) -> list[str]:
    if not re.search("Rnn|Lstm|Gru|Attention|BatchNorm|EmbeddingBag|Loss", kind.__name__):
        return []
    results = re.compile(r"_raw_saved_(result|philox|rng_state|unused|cum_seq|.*log_?sumexp)")
    return [name for name in dir(kind) if results.match(name)]
