"""The policy of one region. `_native/protocol.py` says when each of its methods is called."""

import contextlib
import sys
import threading
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._operators import Operator, describe_by_name, estimate
from .._storage import Tier, duplicate, streams
from .._tensors import SMALL, is_weight, plain_parts, storage_behind
from .._torch.compiler import is_called_by_compiled_code, is_called_by_inductor
from .._torch.dispatch import hidden_from_dynamo, methods_hidden_from_dynamo
from .._torch.graph import backward_id
from .._torch.modes import (
    autocast_state,
    kernel_flags,
    set_kernel_flags,
    without_dispatch_modes,
    without_function_modes,
)
from .._torch.objects import (
    is_capturing_a_graph,
    is_in_custom_function,
)
from . import calls, draws, errors, reasons, repeaters, report, unusual
from .blocks import Blocks
from .budget import Budget
from .calls import unobserved_by
from .forecast import Forecast
from .foreign import declares_its_writes
from .offloading import Offloads
from .ordering import Ordering
from .pinning import Pinning
from .restoring import Restorer
from .room import NOTHING, Room
from .stored import StoredValue
from .storing import Storer
from .usage import Counted, Undroppable, Usage, is_library

if TYPE_CHECKING:
    from .._native.extension import Recorder, Value

_MANY_RESULTS = _MANY_WRITES = 8

hidden_from_dynamo(describe_by_name)  # The native recorder calls it, as it calls the tape.


@methods_hidden_from_dynamo
class Tape:
    """Autograd's nodes keep the recorder alive through its unpack hook, and that keeps the tape."""

    INPUT, FOREIGN, UNUSUAL = reasons.INPUT, reasons.FOREIGN, reasons.UNUSUAL
    ASKED, BUFFER, COMPILED = reasons.ASKED, reasons.BUFFER, reasons.COMPILED
    EFFECTS = reasons.EFFECTS
    estimate, is_library = staticmethod(estimate), staticmethod(is_library)

    def __init__(self, usage: Usage, budget: Budget, blocks: Blocks, tier: Tier) -> None:
        self._usage, self._counts, self._blocks, self._tier = usage, usage.counts, blocks, tier
        self._budget, self._ordering = budget, Ordering()
        self._room = Room(usage, budget, blocks, self._ordering)
        self._restorer = Restorer(usage, blocks, self._room, self._ordering)
        self._pinning, self._undroppable = Pinning(blocks, usage.counts), Undroppable(usage)
        self._verifier = self._room.verifier
        self._storer = Storer(usage, budget, blocks, tier)
        self._flags = kernel_flags()
        self._unrecorded_backward: int | None = None
        self._has_warned = False
        self.has_company = False  # Another region comes just before or after it.
        self._lock = threading.RLock()  # Backward may run on other threads, even during the region.
        weakref.finalize(self, tier.close)
        weakref.finalize(self, self._ordering.take_back).atexit = False

    def attach(self, recorder: "Recorder") -> None:
        self._recorder = self._room.recorder = self._restorer.recorder = weakref.proxy(recorder)

    def on_due(self, context: int, in_use: int) -> None:
        with self._lock, without_function_modes(), without_dispatch_modes():
            history = self._recorder.history
            if self._counts.has_emptied or self._blocks.wants_cut(context, in_use, history):
                self._cut(context)
            self._blocks.set_thresholds()

    def cut_for_good(self) -> None:
        """Ends the block here, and stores what later ones need of it for as long as they do."""
        with self._lock:
            self._blocks.barrier = self._counts.operators
            if self._blocks.cuts[-1].position < self._counts.operators:
                self._cut(0)
                self._blocks.set_thresholds()
            self._blocks.cuts[-1].sever()

    def _cut(self, context: int) -> None:
        counts, blocks = self._counts, self._blocks
        # After a backward has freed the graph, the record starts afresh.
        is_fresh, counts.has_emptied = counts.has_emptied or not counts.storages, False
        self._recorder.cut()
        if is_fresh or not blocks.merges:
            self._recorder.sever(sys.maxsize)
        blocks.cut(context, self._recorder.history, is_fresh=is_fresh)
        self._stop_replaying(self._pinning.wasteful(self._recorder, is_final=False))
        blocks.thin()
        self._room.after_cut()
        self._usage.note_forward()

    def make_room(self, incoming: int) -> None:
        with self._lock, without_function_modes(), without_dispatch_modes():
            self._usage.note_forward()
            self._room.before_operator(incoming)

    def _stop_replaying(self, wasteful: Iterator[tuple[int, int]]) -> None:
        for index, saved_bytes in wasteful:
            span = self._blocks.span(index)
            if saved_bytes:
                try:
                    with self._replaying():
                        self._restorer.restore_all(span)
                except errors.NotGathered:
                    continue
                self._recorder.keep_within(span, reasons.SMALLER)
            if self._restorer.is_recording:
                self._recorder.sever(span[1] + 1)
            self._blocks.stop_replaying(index)

    def site(self, code: types.CodeType | None, line: int, operator: Operator | None) -> int:
        return self._usage.add_site(code, line, operator)

    def note_stream(self, device: torch.device) -> None:
        self._ordering.note_stream(device)
        self._budget.note_device(device)
        self._room.sketches_with_tensors = True
        if self._room.offloads is None and self._tier.in_flight and streams.serves(device):
            self._room.offloads = Offloads(self._usage, self._ordering)

    def note_function(self, result: Tensor) -> None:
        with without_function_modes():
            self._undroppable.note_function(result, self._recorder)

    def note_tangent(self, tensor: Tensor) -> None:
        with without_function_modes(), without_dispatch_modes():
            self._undroppable.note_tangent(tensor, self._recorder)

    def parts(self, tensor: Tensor) -> list[Tensor]:
        with without_function_modes(), without_dispatch_modes():
            return plain_parts(tensor)

    def why_not_recorded_without_grad(self) -> str | None:
        if not calls.is_pending() and is_called_by_inductor():  # Its kernels write to these unseen.
            return reasons.COMPILED
        is_idle = not (self._counts.storages or is_in_custom_function())
        is_idle = is_idle or backward_id() == self._unrecorded_backward
        return reasons.WITHOUT_GRAD if is_idle or torch.is_inference_mode_enabled() else None

    def is_buffer(self, partial_writes: int, is_long_unused: bool) -> bool:
        """A solver's boundary conditions are a few such writes, between uses of the whole."""
        return is_long_unused or partial_writes >= _MANY_WRITES

    def copy_part(self, tensor: Tensor) -> Tensor:
        with without_function_modes(), without_dispatch_modes():
            self._counts.count(copy := duplicate(tensor.detach()))
        return copy

    def why_not_read(self, tensor: Tensor, result_bytes: int) -> str | None:
        """A product with a weight that a foreign kernel has dequantised is the smaller to keep."""
        with without_function_modes():
            is_larger = tensor.nbytes > max(SMALL, 2 * result_bytes)
            return reasons.SMALLER if is_larger and not is_weight(tensor) else None

    def why_not_gathered(self, old: int, again: int) -> str | None:
        """The result is no larger than the results that were collected for it, and is one value.

        But results that are joined again and again, as in a DenseNet, are smaller than all that is
        made of them. They are stored once, like any other state.
        """
        return reasons.GATHERED if old > max(_MANY_RESULTS, again) else None

    def snapshot(self, tensor: Tensor) -> Tensor | None:
        with without_function_modes(), without_dispatch_modes():
            return self._storer.snapshot(tensor)

    def store(self, value: "Value", tensor: Tensor, base: Tensor) -> None:
        with without_function_modes():
            self._storer.store(value, tensor, base)

    def flags(self, operator: Operator, dtype: torch.dtype) -> Any:
        if operator.is_flagged or torch.get_default_dtype() is not self._flags.default_dtype:
            self._flags = self._flags if (flags := kernel_flags()) == self._flags else flags
        if operator.is_flagged:
            self._verifier.note_kernel(operator, dtype, self._flags)
        return self._flags

    def fills(self, arguments: Sequence[Any]) -> bool:
        with without_function_modes(), without_dispatch_modes():
            return repeaters.fills_every_row(arguments)

    def before_call(self, operator: Operator, arguments: Sequence[Any]) -> Any:
        autocast = autocast_state() if operator.is_opaque else []
        with without_function_modes(), without_dispatch_modes():
            return repeaters.before(operator, arguments, autocast)

    def after_call(self, repeat: Any, result: Tensor | None) -> Any:
        with without_function_modes(), without_dispatch_modes():
            if not isinstance(repeat, draws.Draw):
                return repeat.after(result)
            is_mask = result is not None and draws.Mask.can_stand_for(repeat, result)
            if result is not None and is_mask and self._room.keeps_mask(result.numel() // 8):
                return draws.Mask(result, self._usage)
        return repeat

    def why_unknown(self, tensor: Tensor) -> str | None:
        is_compiled = not tensor.requires_grad and is_called_by_compiled_code()
        return reasons.COMPILED if is_compiled else None

    def parts_to_pack(self, tensor: Tensor) -> dict[str, Tensor]:
        return unusual.parts_to_pack(tensor, self._recorder)

    def pack_unusual(self, tensor: Tensor, is_output: bool, parts: dict[str, Any]) -> Any:
        if parts:
            return unusual.InParts(tensor, is_output, parts)
        return unusual.Whole.of(tensor, is_output, self._usage)

    def unpack_unusual(self, packed: Any, checks_version: bool, parts: dict[str, Tensor]) -> Tensor:
        return packed.get(checks_version, parts)

    def identity_of_unusual(self, packed: Any) -> Any:
        return packed.identity()

    def before_function_backward(self, function: type, tensor: Tensor) -> None:
        """That Function's backward is about to get a tensor that it has saved."""
        if type(tensor) is not Tensor or declares_its_writes(function):
            return
        with without_function_modes():
            storage = storage_behind(tensor)
        if storage is not None and (stored := self._usage.stored_in.get(id(storage))) is not None:
            with self._lock, unobserved_by(self._recorder):
                stored.before_backward_may_write(tensor)

    def keep(self, value: "Value", base: Tensor) -> None:
        with without_function_modes():
            self._storer.share(value, base, base)

    def keep_reassigned(self, tensor: Tensor) -> Counted:
        return Counted(self._usage, tensor.numel() * tensor.element_size(), reasons.REASSIGNED)

    def sketch(self, base: Tensor) -> Any:
        with without_function_modes(), without_dispatch_modes():
            return self._verifier.sketch(base)

    def verify(
        self, expected: Any, actual: Any, dtype: torch.dtype, made_by: Operator | None
    ) -> None:
        self._verifier.compare(expected, actual, dtype, made_by)

    def offload(self, value: "Value", base: Tensor, position: int) -> None:
        assert self._room.offloads is not None
        stored = StoredValue(value, base, base, self._usage)
        stored.park(self._room.offloads.park(base, position))
        value.stored = stored

    def prepare(self, position: int) -> None:
        if is_capturing_a_graph():
            raise errors.capturing()
        with self._lock, without_function_modes(), without_dispatch_modes():
            self._stop_replaying(self._pinning.passed(self._recorder, position))
            self._restorer.prepare(position)
        self._check_the_budget()
        if not (self._has_warned or self.has_company):
            self.has_company = True  # It is warned of once.
            report.warn_if_all_is_one_call(self._usage)

    def restore(self, packed: Any, position: int, running_total: int, is_stored: bool) -> None:
        if is_capturing_a_graph():
            raise errors.capturing()
        with self._lock, without_function_modes(), without_dispatch_modes():
            if not self._restorer.is_recording:
                self._stop_replaying(self._pinning.passed(self._recorder, position))
            with self._replaying():
                if is_stored:
                    self._restorer.load(packed, position, running_total)
                else:
                    first, _ = self._restorer.replay(packed, position, running_total)
            self._verifier.finish_with_backward()
        if not self._restorer.is_recording:
            self._check_the_budget()
        elif not is_stored:  # A backward inside the region has needed a replay.
            self._room.note_restored_inside((first, position), is_early_use=torch.is_grad_enabled())
            if not torch.is_grad_enabled():  # It is a long one, which is not worth a record.
                self._unrecorded_backward = backward_id()

    @contextlib.contextmanager
    def _replaying(self) -> Iterator[None]:
        callers_flags = kernel_flags()
        self._ordering.take_back()
        try:
            yield
        except (CheckpointError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, IndexError) as error:
            raise errors.failure(error) from error
        finally:
            set_kernel_flags(callers_flags)
            self._verifier.flush()
            self._ordering.join()

    def _check_the_budget(self) -> None:
        limit = self._usage.limit
        if limit is not None and self._usage.has_missed_the_budget and not self._has_warned:
            self._has_warned = True
            with self._lock:
                least = self._room.budget_for(self._restorer.least_budget())
            report.warn_of_a_missed_budget(self._usage, limit, least)

    def set_flags(self, flags: Any) -> None:
        set_kernel_flags(flags)

    def store_state(
        self, position: int, running_total: int, state: list[tuple["Value", Tensor]]
    ) -> None:
        self._storer.insert_cut(position, running_total, state)

    def refusal(self, cause: str, *details: Any) -> Exception:
        return getattr(errors, cause)(*details)

    def drop_all(self) -> tuple[int, int] | None:
        """Backward is not next. Returns the bytes of the stored states and of the saved tensors.

        A region with a budget stays as it is, and so does one that backward has finished.
        """
        if self._room.is_strict or not self._counts.storages:
            return None
        with self._lock, unobserved_by(self._recorder):
            self._room.drop(0, NOTHING)
        self.has_company = True
        return self._usage.states, self._counts.saved

    def drop_states(self) -> None:
        with self._lock:
            self._blocks.remove_all()
        self.drop_all()

    def close(self) -> None:
        self._restorer.is_recording = False
        with self._lock, without_function_modes(), without_dispatch_modes():
            self._ordering.join()
            try:
                self._recorder.close()
            finally:
                self._verifier.flush()
                self._storer.close()
        self._usage.note_forward()

    def finish(self) -> None:
        """The region has ended without an error. Makes room for the start of its backward."""
        counts, usage, blocks = self._counts, self._usage, self._blocks
        with self._lock, without_function_modes(), without_dispatch_modes():
            self._tier.flush()
            if self._room.offloads is not None:
                self._room.offloads.finish()
            self._stop_replaying(self._pinning.wasteful(self._recorder, is_final=True))
            if not self._room.is_strict:
                blocks.thin_for_backward(lambda span: self._recorder.gradients_during(span)[1])
            counts.sweep()
            working = self._recorder.gradients_during((0, counts.operators))[1]
            self._room.before_backward(working)
            usage.limit = self._budget.limit
            by_price, largest = self._recorder.bytes_by_price()
            usage.forecast = Forecast(
                by_price=by_price,
                cost=counts.cost,
                fixed=max(0, counts.in_memory - counts.resident - usage.states),
                states=usage.states,
                working=working,
                largest=largest,
                state=blocks.state_bytes,
                block=blocks.due_bytes,
            )
            if counts.storages:
                self._restorer.prepare(counts.operators)
                counts.prepared = 0, -1  # The program may make or free much before backward.
        self._check_the_budget()
        if not self._has_warned:
            report.warn_if_little_is_saved(usage)
