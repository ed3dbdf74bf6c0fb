"""The policy of one region. `_native/protocol.py` says when each of its methods is called."""

import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._operators import Operator
from .._storage import Tier
from .._tensors import SMALL, plain_parts
from .._torch.compiler import is_called_by_compiled_code
from .._torch.dispatch import methods_hidden_from_dynamo
from .._torch.functorch import is_wrapped
from .._torch.graph import backward_id
from .._torch.modes import (
    kernel_flags,
    set_kernel_flags,
    without_dispatch_modes,
    without_function_modes,
)
from .._torch.objects import (
    is_capturing_a_graph,
    is_in_custom_function,
    is_under_torch_func,
    version,
    without_own_graph,
)
from . import draws, errors, reasons, verification
from .ordering import Ordering
from .placement import Placement
from .report import Counted, Usage
from .snapshots import InputCopies, Snapshot, Snapshots
from .stored import StoredValue

if TYPE_CHECKING:
    from .._native.extension import Recorder, Value

_MANY_RESULTS = 8


class _Unusual(NamedTuple):
    """A saved tensor that has no plain storage to follow, and so stays as it is."""

    tensor: Tensor
    version: int
    is_original: bool
    counted: Counted | None


@methods_hidden_from_dynamo
class Tape:
    """Autograd's nodes keep the recorder alive through its unpack hook, and that keeps the tape."""

    INPUT, FOREIGN, UNUSUAL = reasons.INPUT, reasons.FOREIGN, reasons.UNUSUAL
    recorder: "Recorder"  # This is a weak proxy.

    def __init__(self, usage: Usage, placement: Placement, tier: Tier) -> None:
        self._usage, self._counts, self._placement, self._tier = (
            usage,
            usage.counts,
            placement,
            tier,
        )
        self._ordering = Ordering()
        self._verifier = verification.Verifier(self._ordering, placement.budget)
        self._input_copies, self._snapshots = InputCopies(), Snapshots(usage)
        self._latest_snapshot: Snapshot | None = None
        self._stored: weakref.WeakSet[StoredValue] = weakref.WeakSet()
        self._flags = kernel_flags()
        self._is_open = True
        self._unrecorded_backward: int | None = None
        self._lock = threading.RLock()  # Backward may run on other threads, even during the region.
        weakref.finalize(self, tier.close)
        weakref.finalize(self, self._ordering.take_back).atexit = False

    def on_due(self, context: int) -> None:
        with self._lock:
            self._cut_and_drop(context)

    def _cut_and_drop(self, context: int) -> None:
        counts, placement = self._counts, self._placement
        # After a backward has freed the graph, the record starts afresh.
        if counts.has_emptied or placement.wants_cut(context):
            is_fresh, counts.has_emptied = counts.has_emptied or not counts.storages, False
            self.recorder.cut(is_fresh or not placement.merges)
            placement.cut(self.recorder.history, is_fresh=is_fresh)
        allowance = placement.allowance()
        if counts.resident > allowance:
            with without_function_modes(), without_dispatch_modes():
                self._ordering.take_back()
                self.recorder.drop(placement.after_dropping(allowance))
                self._verifier.flush()
        self._usage.note_peak()
        placement.check()
        placement.set_thresholds(allowance)

    def note_stream(self, device: torch.device) -> None:
        self._ordering.note_stream(device)

    def parts(self, tensor: Tensor) -> list[Tensor]:
        with without_function_modes(), without_dispatch_modes():
            return plain_parts(tensor)

    def why_not_recorded_without_grad(self) -> str | None:
        if is_called_by_compiled_code():  # Its kernels write to these results unseen.
            return reasons.COMPILED
        is_idle = not (self._counts.storages or is_in_custom_function())
        is_idle = is_idle or backward_id() == self._unrecorded_backward
        return reasons.WITHOUT_GRAD if is_idle or torch.is_inference_mode_enabled() else None

    def why_not_copied(self, value: "Value", tensor: Tensor) -> str | None:
        """Each block would copy the whole buffer for a write to a part, as in `out[t] = y`."""
        with without_function_modes(), without_dispatch_modes():
            is_a_part = 2 * tensor.nbytes <= value.nbytes
        return reasons.WRITE_ONLY if is_a_part and self._placement.is_old(value) else None

    def why_not_gathered(self, count: int) -> str | None:
        """The result is no larger than the results that were collected for it, and is one value."""
        return reasons.GATHERED if count > _MANY_RESULTS else None

    def snapshot(self, tensor: Tensor) -> Tensor | None:
        with without_function_modes(), without_dispatch_modes():
            snapshot = self._latest_snapshot = self._snapshots.take(tensor)
            return None if snapshot is None else snapshot.get()

    def store(self, value: "Value", tensor: Tensor, base: Tensor) -> None:
        snapshot, self._latest_snapshot = self._latest_snapshot, None
        with without_function_modes():
            if snapshot is not None and snapshot.is_copy(tensor):
                value.stored = snapshot
            elif value.why_kept is None:
                self._store_state(value, tensor, base)
            else:
                stored = self._share(value, tensor, base)
                if value.why_kept == reasons.INPUT:
                    self._input_copies.consider(stored, is_read_whole=tensor.nbytes >= value.nbytes)

    def _store_state(self, value: "Value", tensor: Tensor, base: Tensor) -> None:
        placement, stored = self._placement, value.stored
        if stored is None or not stored.is_held:
            stored = self._share(value, tensor, base)
            stored.offload(self._tier)
        elif not stored.is_on_device and placement.is_needed_by_an_earlier_block(stored):
            stored.share(tensor, base)  # It is loop-invariant, and would cross the bus every block.
        placement.add_to_cuts(value, stored)
        if not placement.merges:
            value.sever()

    def _share(self, value: "Value", tensor: Tensor, base: Tensor) -> StoredValue:
        stored = value.stored = StoredValue(tensor, base, value.why_kept, self._usage)
        self._stored.add(stored)
        if value.why_kept != reasons.INPUT:
            self._placement.note_stored(value.nbytes)
            self._counts.due_mass -= value.nbytes
        return stored

    def flags(self, operator: Operator, dtype: torch.dtype) -> Any:
        if operator.is_flagged or torch.get_default_dtype() is not self._flags[-1]:
            self._flags = self._flags if (flags := kernel_flags()) == self._flags else flags
        if operator.is_flagged:
            self._verifier.note_precision(operator, dtype, self._flags)
        return self._flags

    def before_draw(self, operator: Operator, arguments: Sequence[Any]) -> draws.Draw | None:
        with without_function_modes(), without_dispatch_modes():
            return draws.Draw.before(operator, arguments) if operator.draws(arguments, {}) else None

    def after_draw(self, repeat: draws.Draw, result: Tensor) -> draws.Draw | draws.Mask:
        with without_function_modes(), without_dispatch_modes():
            if draws.Mask.can_stand_for(repeat, result) and self._placement.keeps_mask(result):
                return draws.Mask(result, self._usage)
        return repeat

    def why_unknown(self, tensor: Tensor) -> str | None:
        is_compiled = not tensor.requires_grad and is_called_by_compiled_code()
        return reasons.COMPILED if is_compiled else None

    def pack_unusual(self, tensor: Tensor, is_output: bool) -> _Unusual:
        held = without_own_graph(tensor) if is_output or is_wrapped(tensor) else tensor
        counted = None
        if tensor.grad_fn is not None:
            why = reasons.TORCH_FUNC if is_under_torch_func() else reasons.UNUSUAL
            counted = Counted(self._usage, tensor.numel() * tensor.element_size(), why)
        return _Unusual(held, version(held), held is tensor, counted)

    def unpack_unusual(self, packed: _Unusual, checks_version: bool) -> Tensor:
        if checks_version and version(packed.tensor) != packed.version:
            raise errors.version(packed.tensor.shape)
        return packed.tensor

    def identity_of_unusual(self, packed: _Unusual) -> Tensor | None:
        return packed.tensor if packed.is_original else None

    def keep(self, value: "Value", base: Tensor) -> None:
        with without_function_modes():
            self._share(value, base, base)

    def keep_reassigned(self, tensor: Tensor) -> Counted:
        return Counted(self._usage, tensor.numel() * tensor.element_size(), reasons.REASSIGNED)

    def sketch(self, base: Tensor) -> Any:
        with without_function_modes(), without_dispatch_modes():
            return self._verifier.sketch(base)

    def verify(
        self, expected: Any, actual: Any, dtype: torch.dtype, made_by: Operator | None
    ) -> None:
        self._verifier.compare(expected, actual, dtype, made_by)

    def restore(self, packed: Any, position: int, mass: int, is_stored: bool) -> None:
        if is_capturing_a_graph():
            raise errors.capturing()
        with self._lock, without_function_modes(), without_dispatch_modes():
            callers_flags = kernel_flags()
            self._ordering.take_back()
            try:
                self._replay(packed, position, mass, is_stored)
            except (CheckpointError, torch.OutOfMemoryError):
                raise
            except (RuntimeError, IndexError) as error:
                raise errors.failure(error) from error
            finally:
                set_kernel_flags(callers_flags)
                self._verifier.flush()
                self._ordering.join()
            self._verifier.finish_with_backward()
            self._placement.check()
        if self._is_open and not is_stored:  # A backward inside the region has needed a replay.
            if torch.is_grad_enabled():
                self._placement.note_early_use(self._counts.mass - mass)
            else:  # It is a long one, whose gradients are not worth a record.
                self._unrecorded_backward = backward_id()

    def _replay(self, packed: Any, position: int, mass: int, is_stored: bool) -> None:
        """Restores a saved tensor. Unless it is only loaded, those that backward needs next too."""
        placement = self._placement
        plan = placement.plan_load(mass) if is_stored else placement.plan(position, mass)
        replay = self.recorder.plan_replay(packed, plan.position, plan.mass, not is_stored)
        self._verifier.flush()  # This frees what has just been dropped.
        before = self._counts.resident
        most = replay.run(placement.choose_cuts(replay, plan.cuts) if plan.cuts else set())
        self._usage.note_peak(max(0, most - (self._counts.resident - before)))
        self._ordering.lend(replay.restored_on_devices())
        if not is_stored:
            placement.prefetch_after(plan)

    def set_flags(self, flags: Any) -> None:
        set_kernel_flags(flags)

    def store_state(self, position: int, mass: int, state: list[tuple["Value", Tensor]]) -> None:
        for value, base in state:
            if value.stored is None or not value.stored.is_held:
                value.stored = StoredValue(base, base, None, self._usage)
                value.stored.offload(self._tier)
        self._placement.insert_cut(position, mass, [value.stored for value, _ in state])

    def refusal(self, cause: str, *details: Any) -> Exception:
        return getattr(errors, cause)(*details)

    def close(self) -> None:
        """The region ends, so later writes go unseen. What the program may write to is copied."""
        self._is_open = False
        with self._lock, without_function_modes(), without_dispatch_modes():
            self._ordering.join()
            try:
                self.recorder.close()
            finally:
                self._verifier.flush()
                self._snapshots.clear()
                for stored in [stored for stored in self._stored if stored.is_in_use]:
                    if stored.why_kept is None:
                        stored.copy_in_case()
                    elif stored.nbytes <= SMALL:
                        self._input_copies.consider(stored, is_read_whole=True)
        self._usage.note_peak()
