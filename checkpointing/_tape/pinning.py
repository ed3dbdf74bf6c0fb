"""Finds the blocks whose replay would need more memory than dropping their tensors frees.

A replay needs the block's inputs. If the program has let go of those, as it does of a batch that it
has loaded, only the record still holds them. A block whose graph has been freed needs nothing.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from .blocks import Blocks

if TYPE_CHECKING:
    from .._native.extension import Counts, Recorder

_RECENT = 3  # The program lets go of a block's inputs within about this many blocks, or keeps them.


class Pinning:
    def __init__(self, blocks: Blocks, counts: "Counts") -> None:
        self._blocks, self._counts = blocks, counts
        self._freed = 0  # What autograd had freed when all blocks were last looked at.

    def wasteful(self, recorder: "Recorder", *, is_final: bool) -> Iterator[tuple[int, int]]:
        """The index and the saved bytes of each, from the last. The caller may remove its cut."""
        counts, cuts = self._counts, self._blocks.cuts
        first, freed = max(0, len(cuts) - 1 - _RECENT), counts.running_total - counts.saved
        if is_final or 2 * (freed - self._freed) > counts.saved:
            first, self._freed = 0, freed
        saved = recorder.bytes_since_each([cut.position for cut in cuts[first:]])
        for index in reversed(range(first, len(cuts) - (not is_final))):
            nbytes = saved[index - first]
            # The state after the block could then never be dropped.
            state = sum(cut.droppable_bytes for cut in cuts[index + 1 : index + 2])
            if not nbytes or cuts[index].pinned_bytes() > nbytes + state:
                yield index, nbytes

    def passed(self, recorder: "Recorder", position: int) -> Iterator[tuple[int, int]]:
        """The same among the blocks that backward has left behind, where a state counts too.

        The program may hold a tensor that backward never reaches, such as a recurrent state after
        the last step. Its saved tensors must not keep all the states before them alive.
        """
        counts, cuts = self._counts, self._blocks.cuts
        first, freed = self._blocks.index_at(position) + 1, counts.running_total - counts.saved
        if freed == self._freed:
            return
        self._freed, end = freed, counts.running_total
        saved = recorder.bytes_since_each([cut.position for cut in cuts[first:]])
        for index in reversed(range(first, len(cuts))):
            nbytes, cut = saved[index - first], cuts[index]
            length, end = end - cut.running_total, cut.running_total
            if not nbytes or nbytes <= min(length // 2, 2 * cut.own_bytes + cut.pinned_bytes()):
                yield index, nbytes
