"""What the extension built from `csrc/` provides, and its twin too."""

from collections.abc import Callable, Sequence, Set
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from torch import Tensor

from .._operators import Contents as BufferContents
from .._operators import Operator
from .protocol import Policy

NAME: str

_Span: TypeAlias = tuple[int, int]  # The first and the last of some positions.

class Contents:
    """What was in memory at one time, in bytes."""

    position: int
    resident: int
    held: int  # The other storages that the region had made.
    working: int
    by_site: Sequence[int]  # `resident` and `held` together, for each site.

class Counts:
    """The running totals of one region, in bytes unless they say otherwise."""

    operators: int  # The number recorded, which is also the position of the next one.
    recomputed: int  # The number run again.
    effects: int  # The number of calls that must never be repeated, such as collectives.
    running_total: int  # All the storages that autograd has ever saved.
    saved: int  # The part of those that it would hold now.
    most_saved: int
    resident: int  # The part of `saved` that is in memory and waits to be dropped.
    largest: int  # The largest storage that it has saved since the policy cleared this.
    storages: int  # The number of those that it would hold now.
    has_emptied: bool  # That number has fallen to zero since the policy cleared this.
    due_total: int  # `on_due` is called before each operator while either of these is reached.
    due_position: int
    due_contexts: set[int]  # It is also called in any of these.
    due_bytes: int  # `make_room` is called before an operator that would take more in all.
    prepared: _Span
    in_memory: int  # All the live storages that the region has made on the compute device.
    peak: int
    near_peak: Contents  # Its total is within a hundredth of `peak`.
    cost: float  # The estimated time of the recorded operators, in nanoseconds.
    recomputed_cost: float

    def count(self, tensor: Tensor, /) -> None:
        """Adds its storage to `in_memory` while it lives. It must not be resident."""

    def sweep(self) -> None:
        """Takes every storage that has died off `in_memory`, which otherwise lags behind."""

    def note_peak(self, working: int, position: int, /) -> None:
        """That many more bytes are in use for a moment."""

class Value:
    """One version of one storage."""

    nbytes: int
    position: int  # That of the operation that makes it, or -1.
    last_read: int  # That of the latest operation that made it or read it, or -1.
    why_kept: str | None
    stored: Any  # The policy's `Stored`, or None.

    def weak(self) -> Callable[[], Value | None]: ...
    def sever(self) -> None:
        """Lets go of the operation that makes it, so it must stay stored."""

class Replay:
    """The operations that lead from the values at hand to wanted ones, in their original order."""

    def running_totals(self) -> list[int]:
        """For each operation, the bytes that autograd had saved before it."""

    def positions(self) -> list[int]: ...
    def sizes(self) -> tuple[int, int, int, int]:
        """The most bytes that it adds, those that it restores, the most that it adds beside those,
        and the largest storage that it restores.
        """

    def crossing_bytes(self) -> list[int]:
        """For each operation, the size of the state that a cut just before it would store."""

    def run(self, cuts: Set[int], /) -> None:
        """Restores the wanted storages.

        It calls `store_state` before each operation whose index is in `cuts`.
        """

    def restored_on_devices(self) -> list[Tensor]:
        """A base for each storage that it has restored on an accelerator."""

class Recorder:
    """Records one region of one thread, and provides its saved-tensor hooks."""

    why_paused: str | None  # While this is set, only writes are followed, and results are kept.
    kept_operators: list[Operator]

    def __init__(self, policy: Policy, counts: Counts, verify: bool, /) -> None: ...
    def start(self) -> None:
        """Begins to observe this thread."""

    def stop(self) -> None:
        """Ends that, if it has begun."""

    def close(self) -> None:
        """Forgets the live storages, and raises an error that observing has met."""

    def introduce(self, tensor: Tensor, /) -> None:
        """Autograd is saving that tensor, which may be a result of a call that has not ended."""

    def pack(self, tensor: Tensor, /) -> Any: ...
    def unpack(self, packed: Any, /) -> Tensor: ...
    def unpack_unchecked(self, packed: Any, /) -> Tensor:
        """Unpacks a tensor even if it has been updated in place."""

    def identity(self, packed: Any, /) -> Any:
        """An input that a custom Function saved, or its class and attributes if it has died.

        It is called before that Function's backward is given the tensor, which it may write to.
        """

    def revive(self, packed: Any, tensor: Tensor, /) -> Tensor:
        """Returns what takes the place of an input that has died: `tensor`, unless another has."""

    def cut(self) -> None:
        """Ends a block."""

    def sever(self, position: int, /) -> None:
        """Frees the operations before that position that only the program's tensors need."""

    def drop(self, allowance: int, spared: _Span, /) -> None:
        """Drops the saved storages of the lowest price, until at most `allowance` is in memory.

        A price is twice the binary logarithm of the nanoseconds that each byte takes to recompute.
        """

    def offload(self, nbytes: int, least_price: int, spared: _Span, /) -> None:
        """Hands the policy about that many bytes of the highest price, and drops them."""

    def keep_within(self, span: _Span, why: str, /) -> None:
        """The storages in memory that were saved within that span will never be dropped."""

    def bytes_since_each(self, positions: list[int], /) -> list[int]:
        """From each position to the next, the saved bytes that are alive and are not kept."""

    def bytes_by_price(self) -> tuple[dict[int, int], int]:
        """The same bytes by their price, and the largest storage among them."""

    def gradients_during(self, span: _Span, /) -> tuple[int, int]:
        """The gradients that wait as backward enters that span, and the most that it works in.

        This is known once the recorder is closed.
        """

    def has_made(self, tensor: Tensor, /) -> bool:
        """Whether that tensor's storage is from inside the region, which is still open."""

    def history(self, length: int, /) -> tuple[list[int], list[int]]:
        """The contexts of the latest operations, and how the bytes in use change before each.

        The changes have one more entry, for the next operation. Earlier operations are forgotten.
        """

    def is_observing(self) -> bool:
        """Whether the caller is the program, and neither the policy nor an operator's kernel."""

    def unobserved(self) -> AbstractContextManager[None]:
        """Hides this thread's operators, for the policy when the recorder has not called it."""

    def value_of(self, tensor: Tensor, /) -> Value | None:
        """The present version of its storage, or None if it is not plain."""

    def contents_of(self, tensor: Tensor, /) -> BufferContents | None:
        """What is asked before its storage is read or written, if a replay may not give it all."""

    def set_contents(self, tensor: Tensor, contents: BufferContents | None, /) -> None: ...
    def set_unknown(self, tensor: Tensor, why: str, /) -> None:
        """Its storage has been written to in a way that no replay will repeat."""

    def disown(self, tensor: Tensor, /) -> None:
        """Its storage is no longer followed or counted, until an operator shows it again."""

    def plan_replay(self, packed: Any, span: _Span, first_total: int, /) -> Replay:
        """Plans to restore `packed`, if given, and what that span saved after that total."""

class AccessObserver:
    """Tells a listener of the first read and the first write of each storage, before they happen.

    It leaves out the storages that operators have made while it observed.
    """

    is_neutral: bool  # Whether operators are dispatched just as they are without it.
    # The results of over 64 bytes that may be partly uninitialised, as that of `torch.empty` may.
    blanks: int

    def start(self, listener: Callable[[Tensor, bool, bool], bool], /) -> None:
        """The listener is given a tensor, whether the call reads it, and whether it writes.

        If it returns True, it is told of the storage's next such access too.
        """

    def stop(self) -> None:
        """Raises what the listener has raised, if that could not be raised at once."""

    def forget(self) -> None:
        """Every storage counts as from outside again, and as neither read nor written."""

    def ignore(self, tensor: Tensor, /) -> None:
        """The steps own that tensor. If it fills its storage, that is left out."""

    def note_result(self, tensor: Tensor, /) -> None:
        """Announces a result of something that is no operator."""

    def note(self, tensor: Tensor, reads: bool, writes: bool, /) -> None:
        """Announces an access that is no operator."""

class StepWalker:
    """Walks the graph of each step of one segment. `_verify/trace.py` describes the walk."""

    def __init__(self, opened_at: int, reads_constants: bool, /) -> None:
        """The segment's nodes are numbered from `opened_at` on."""

    def begin(self, state: list[Tensor], /) -> None:
        """A step is about to run from that state."""

    def walk(self, state: list[Tensor], ys: list[Tensor], x: list[Tensor], foreign: Any, /) -> bool:
        """Returns whether the trace and the exits are those of the previous walk.

        The step has returned `state` and `ys`. `foreign` is as in `Ownership`, or None.
        """

    def trace(self) -> bytes: ...
    def exits(self) -> tuple[list[Any], list[Any], list[Any]]:
        """The edges out of the segment: among the given ones, under the state, and under `ys`."""

    def nodes(self) -> list[Any]: ...
    def given(self) -> list[Any]:
        """The edges of the state that the step was given, and then those of its `x`."""

    def first(self) -> int:
        """The number of the step's first node."""

    def end_step(self) -> tuple[Any, ...]:
        """Returns the fields of its `Constants`. The next step begins with its state."""

def sketch(tensor: Tensor, /) -> Tensor | None:
    """Four random projections of a CPU tensor, its norm and a zero. None if it cannot be read."""

def node_inside(node: Any, /) -> Any:
    """The operator's own node inside a node that updates a view, or None."""

def is_blank(tensor: Tensor, /) -> bool:
    """Whether an `AccessObserver` saw its storage made without values, and not filled since."""

def repeat(
    launches: Sequence[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]],
    moves: Sequence[tuple[Tensor, int, int, int]],
    count: int,
    /,
) -> None:
    """Makes those calls `count` times.

    A move is `(view, first, distance, period)`. That view is an argument of the calls and has no
    other use. In each step its storage offset is `first + step % period * distance`.
    """

def mm(left: Tensor, right: Tensor, /, *, out: Tensor) -> None:
    """Like `torch.mm` without autograd, and faster on the processors where its BLAS is slow."""

def addmm(
    bias: Tensor, left: Tensor, right: Tensor, /, *, alpha: float = 1, beta: float = 1, out: Tensor
) -> None:
    """The same for `torch.addmm`."""

def has_callbacks() -> bool:
    """Whether anything observes this thread's operators."""

def is_pool_installed() -> bool:
    """Whether PyTorch's CPU allocator has been replaced."""
