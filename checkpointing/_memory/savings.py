"""The one warning that checkpointing saves little memory, and the rule for when it is due."""

from collections.abc import Iterable

from torch import Tensor

from .._errors import warn
from .._sizes import format_bytes
from .._tensors import storage_of
from .._torch.graph import Node
from .._tree import Nest
from .sizing import saved_storages, storage_bytes

_NOTICEABLE = 1 << 22


def saves_little(kept: float, plain: float) -> bool:
    """Whether keeping that many bytes, where autograd would hold `plain`, is worth a warning."""
    return kept > _NOTICEABLE and 2 * kept > plain > 0


def warn_of_little_saving(
    subject: str, cause: str, sizes: tuple[float, float] | None = None
) -> None:
    """`sizes` are the bytes that are kept and those that autograd would hold, if they are known."""
    if sizes is None:
        warn(f"{subject} saves little memory: {cause}")
        return
    kept, plain = sizes
    warn(
        f"{subject} saves {'no' if kept > plain else 'little'} memory: it keeps "
        f"{format_bytes(kept)}, where autograd would hold {format_bytes(plain)}. {cause}"
    )


class LoopSavings:
    """Warns once if what a loop stores comes near to the activations that it replaces."""

    def __init__(self) -> None:
        self.has_warned = False
        self._step_bytes = 0.0  # The most that a weighed step has saved for its backward.

    def wants_a_graph(self, stored: int, steps: int) -> bool:
        """Weighing a graph is slow, so it is done only before a warning."""
        return not self.has_warned and saves_little(stored, max(1, self._step_bytes * steps))

    def weigh(self, nodes: Iterable[Node], steps: int, constants: Iterable[Tensor]) -> None:
        saved = saved_storages(nodes).difference(map(storage_of, constants))
        self._step_bytes = max(self._step_bytes, 1, storage_bytes(saved) / steps)

    def check(self, stored: int, steps: int, state: Nest) -> None:
        if self.has_warned or not saves_little(stored, plain := self._step_bytes * steps):
            return
        self.has_warned, sizes = True, [storage_of(t).nbytes() for t in state.tensors]
        largest = state.structure.path("state", sizes.index(max(sizes))) if sizes else "state"
        cause = (
            f"By step {steps} it has stored that much of its states, and of the tensors that the "
            f"body updates in place. The largest part of the state is {largest}. If that collects "
            "outputs, return them as the y of scan instead. Otherwise store fewer states, with a "
            "larger block_size or with checkpoints."
        )
        warn_of_little_saving("the loop", cause, (stored, plain))
