"""Makes sure that a loop under `torch.func` saves memory, or says why it does not."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._errors import warn
from .._loop.loop import Loop
from .._tensors import is_plain, nbytes
from .._torch.functorch import layers
from .._torch.graph import Node, saved_tensors
from .._torch.modes import without_function_modes, without_modes
from .captures import refusal

_NEGLIGIBLE = 4 << 20


class Savings:
    """Is told of each block. The first graph stands for all, since weighing one is slow."""

    def __init__(self) -> None:
        self._survivors: list[list[weakref.ref[Tensor]]] = []
        self._step_bytes, self._steps, self._stored_bytes = 0.0, 0, 0
        self._stored: weakref.WeakSet[Any] = weakref.WeakSet()

    def note_graph(self, nodes: list[Node], steps: int) -> None:
        self._steps += steps
        if nodes and not self._step_bytes:
            saved = {memory_of(t): _size(t) for node in nodes for t in saved_tensors(node)}
            self._step_bytes = (1 + sum(saved.values())) / steps

    def note_inputs(self, inputs: Iterable[Tensor]) -> None:
        """The first block's are not counted, since they include the weights and `xs`."""
        is_first = not self._stored
        for tensor in inputs:
            if (memory := memory_of(tensor)) not in self._stored:
                self._stored.add(memory)
                self._stored_bytes += 0 if is_first else _size(tensor)

    def note_survivors(self, survivors: list[weakref.ref[Tensor]]) -> None:
        """The first block may fill a cache, and the latest may have left a result somewhere."""
        if len(self._survivors) > 1 and any(ref() is not None for ref in self._survivors[-1]):
            raise refusal(
                "keeps tensors with a graph in a list or an attribute",
                "Return them as y or in the state, detach them",
            )
        self._survivors.append(survivors)

    def warn(self, loop: Loop) -> None:
        settings = loop.settings
        ignored = {
            "compile": settings.compile,
            "memory_budget": settings.memory_budget,
            "checkpoints": settings.checkpoints and loop.known_length is None,
            "offload": settings.offload not in ("cpu", None),
        }
        if names := [name for name, is_set in ignored.items() if is_set]:
            warn(
                f"under a torch.func transform, this loop ignores {' and '.join(names)}. It runs "
                "eager blocks, and keeps their states on the device. Size them with block_size."
            )
        if self._stored_bytes > self._step_bytes * self._steps + _NEGLIGIBLE:
            warn(
                "the loop saves no memory: its stored states, and the copies of the tensors that "
                "it writes to, outweigh its activations. Return the outputs as y."
            )


def memory_of(tensor: Tensor) -> Any:
    """Tensors that share memory give the same object."""
    plain = layers(tensor)[-1]
    with without_function_modes():
        return plain.untyped_storage() if is_plain(plain) else _Unshared()


class _Unshared:
    """Stands for the memory of a tensor that has no single storage."""


def _size(tensor: Tensor) -> int:
    with without_modes():
        return nbytes(layers(tensor)[-1:])
