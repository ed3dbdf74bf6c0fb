"""Makes sure that a loop under `torch.func` saves memory, or says why it does not."""

import weakref
from collections.abc import Iterable

from torch import Tensor, UntypedStorage

from .._errors import warn
from .._loop.loop import Loop
from .._memory.savings import LoopSavings
from .._tensors import storage_of
from .._torch.graph import Node
from .._tree import Nest
from .captures import refusal


class Savings:
    """Estimates the saving from the first block's graph, because measuring a graph is slow."""

    def __init__(self) -> None:
        self._savings, self._is_weighed = LoopSavings(), False
        self._survivors: list[list[weakref.ref[Tensor]]] = []
        self._stored, self._stored_bytes = weakref.WeakSet[UntypedStorage](), 0

    def note_graph(self, nodes: list[Node], steps: int) -> None:
        if nodes and not self._is_weighed:
            self._savings.weigh(nodes, steps, ())
            self._is_weighed = True

    def note_inputs(self, inputs: Iterable[Tensor], state: Nest, stop: int) -> None:
        """The first block's are not counted, since they include the weights and `xs`."""
        is_first = not self._stored
        for storage in map(storage_of, inputs):
            if storage not in self._stored:
                self._stored.add(storage)
                self._stored_bytes += 0 if is_first else storage.nbytes()
        self._savings.check(self._stored_bytes, stop, state)

    def note_survivors(self, survivors: list[weakref.ref[Tensor]]) -> None:
        """The first block may fill a cache, and the latest may have left a result somewhere."""
        if len(self._survivors) > 1 and any(ref() is not None for ref in self._survivors[-1]):
            raise refusal(
                "keeps tensors with a graph in a list or an attribute",
                "Return them as y or in the state, detach them",
            )
        self._survivors.append(survivors)


def warn_of_ignored_options(loop: Loop) -> None:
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
