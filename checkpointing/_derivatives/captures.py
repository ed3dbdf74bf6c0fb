"""Finds the tensors that a block of steps takes from outside, however they are wrapped."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._errors import CheckpointError
from .._loop import scope
from .._operators import tensors_among, written_by_function
from .._torch.functorch import has_graph, layers, level_of, transforms
from .._torch.graph import Edge, Node, Ownership, is_leaf_node
from .._torch.modes import without_function_modes
from .._torch.objects import version
from .._torch.patches import rewriting_function_arguments

_HOOKS = ("register_hook", "retain_grad")


def refusal(what: str, remedy: str) -> CheckpointError:
    return CheckpointError(
        f"the body {what}, which cannot be replayed under a torch.func transform. {remedy}, or run "
        "the plain loop with block_size=0."
    )


@dataclass(slots=True)
class _Met:
    tensor: weakref.ref[Tensor]
    version: int
    is_own: bool  # Whether these steps have made it.
    before: Tensor | None = None  # A copy from before the first update in place.


class CaptureMode(TorchFunctionMode):
    """Notes every tensor that a torch function is given.

    A tensor with an older graph is captured. One without a graph may be captured or made by a step.
    It is held weakly, and counts as captured if it outlives the steps' graph.
    """

    def __init__(self, on_capture: Callable[[], None] | None = None) -> None:
        """`on_capture` is called for each tensor with an older graph that is not `allow`ed."""
        super().__init__()
        self._proxies, self._on_capture = scope.current().proxies, on_capture
        self._depth = len(transforms())
        self._met: dict[int, _Met] = {}
        self._kept: list[Tensor] = []
        # For each edge into an older graph, or id of a leaf, the ids of the tensors that have it.
        self._entries: dict[Edge | int, list[int]] = {}
        self._announced: set[int] = set()
        self._foreign: set[Node] = set()
        self.ownership = Ownership.from_now(self._foreign)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _HOOKS:
            raise refusal(f"calls {name}", "Use an autograd Function")
        given = [*args, *kwargs.values()] if kwargs else args
        self._meet_all(given)
        if written := written_by_function(name, args, kwargs or {}):
            self._back_up(written)
        result = func(*args, **(kwargs or {}))
        self._meet_all([result], are_results=True)
        return result

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        def meet(args: Any) -> Any:
            # Each transform applies a Function again, one level down, to what it has unwrapped.
            if len(transforms()) >= self._depth:
                self._meet_all(args)
            return tuple(self._proxies.get(id(item), item) for item in args)

        with self, rewriting_function_arguments(meet):
            yield

    def allow(self, tensors: Iterable[Tensor]) -> None:
        """These are inputs of the steps already, so their graphs may be reached."""
        with without_function_modes():
            for tensor in tensors:
                self._keep(tensor)
                self._announced.add(id(tensor))

    def expect(self, tensors: Sequence[Tensor]) -> None:
        """These come from outside the steps, however new their nodes are."""
        self.allow(tensors)
        with without_function_modes():
            for tensor in tensors:
                self._note(tensor, is_own=False)

    def forget(self, tensors: Iterable[Tensor]) -> None:
        """The steps have met these as their state, so they are not captured."""
        for tensor in tensors:
            self._met.pop(id(tensor), None)

    def outside(self) -> list[Tensor]:
        """The tensors that a torch function has been given, and that the steps did not make."""
        tensors = (met.tensor() for met in list(self._met.values()) if not met.is_own)
        return [tensor for tensor in tensors if tensor is not None]

    def has_met(self, tensor: Tensor) -> bool:
        return id(tensor) in self._met

    def walk(self, results: Sequence[Tensor]) -> tuple[list[Node], set[int]]:
        """The steps' nodes at all levels, and the ids of the tensors that get a gradient."""
        roots = [(t.grad_fn, t.output_nr) for result in results for t in layers(result)]
        (nodes, exits), reached = self.ownership.walk(roots), set[int]()
        for edge in exits:
            key = id(edge[0].variable) if is_leaf_node(edge[0]) else edge
            if key not in self._entries:
                raise refusal(
                    "hands a captured tensor to TorchScript or to an extension",
                    "Carry that tensor in the state",
                )
            # Several wrappers may share an inner tensor, and then it is not known which was used.
            reached.update(self._entries[key] if len(self._entries[key]) == 1 else ())
        return nodes, reached

    def has_made(self, tensor: Tensor) -> bool:
        """Whether these steps have given it a node, at any level."""
        return any(map(self.ownership.owns, [layer.grad_fn for layer in layers(tensor)]))

    def captured(self) -> list[tuple[Tensor, Tensor | None]]:
        """Each with a copy from before the steps, if they wrote to it. Drop their graph first."""
        found = []
        for met in list(self._met.values()):
            if (tensor := met.tensor()) is not None and not met.is_own:
                if met.before is None and version(tensor) != met.version:
                    raise refusal(
                        "updates a captured tensor through a view or an argument",
                        "Carry that tensor in the state",
                    )
                found.append((tensor, met.before))
        return found

    def survivors(self) -> list[weakref.ref[Tensor]]:
        """The tensors that keep a part of the steps' graph alive, once the loop has dropped it."""
        refs = [met.tensor for met in list(self._met.values())]
        return [ref for ref in refs if (tensor := ref()) is not None and self.has_made(tensor)]

    def _meet_all(self, items: Sequence[Any], *, are_results: bool = False) -> None:
        for given in tensors_among(items):
            tensor = self._proxies.get(id(given), given)
            if id(tensor) in self._met:
                continue
            # A transform inside the body has made it, and `active` has noted what it wraps.
            if (level := level_of(tensor)) > self._depth:
                if self._on_capture is not None and level > len(transforms()):
                    self._on_capture()
            else:
                with without_function_modes():
                    is_new = self.has_made(tensor)
                    if not is_new and id(tensor) not in self._announced and has_graph(tensor):
                        if self._on_capture is not None and not are_results:
                            self._on_capture()
                        self._keep(tensor)
                    self._note(tensor, is_own=is_new or are_results)

    def _keep(self, tensor: Tensor) -> None:
        for layer in layers(tensor):
            self._kept.append(layer)
            self._foreign.add(layer.grad_fn)
            key = id(layer) if layer.is_leaf else (layer.grad_fn, layer.output_nr)
            self._entries.setdefault(key, []).append(id(tensor))

    def _note(self, tensor: Tensor, *, is_own: bool) -> None:
        forget = functools.partial(_forget, weakref.ref(self), id(tensor))
        self._met[id(tensor)] = _Met(weakref.ref(tensor, forget), version(tensor), is_own)

    def _back_up(self, tensors: Iterable[Tensor]) -> None:
        for given in tensors:
            tensor = self._proxies.get(id(given), given)
            met = self._met.get(id(tensor))
            if met is None or met.is_own or met.before is not None:
                continue
            if version(tensor) == met.version:
                with torch.enable_grad():
                    met.before = tensor.clone()


def _forget(mode: weakref.ref[CaptureMode], key: int, _: object) -> None:
    if (alive := mode()) is not None:
        alive._met.pop(key, None)
