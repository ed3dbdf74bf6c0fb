"""The policy of one region. `_native/protocol.py` says when each of its methods is called."""

import contextlib
import sys
import threading
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._operators import Operator, estimate
from .._storage import Tier, duplicate, streams
from .._tensors import plain_parts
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
from . import draws, errors, reasons, report
from .blocks import Blocks
from .budget import Budget
from .forecast import Forecast
from .offloading import Offloads
from .ordering import Ordering
from .pinning import Pinning
from .restoring import Restorer
from .room import Room
from .stored import StoredValue
from .storing import Storer
from .undroppable import Undroppable
from .usage import Counted, Usage, is_library

if TYPE_CHECKING:
    from .._native.extension import Recorder, Value

_MANY_RESULTS = _MANY_WRITES = 8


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
    ASKED, BUFFER, COMPILED = reasons.ASKED, reasons.BUFFER, reasons.COMPILED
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
        self._lock = threading.RLock()  # Backward may run on other threads, even during the region.
        weakref.finalize(self, tier.close)
        weakref.finalize(self, self._ordering.take_back).atexit = False

    def attach(self, recorder: "Recorder") -> None:
        self._recorder = self._room.recorder = self._restorer.recorder = weakref.proxy(recorder)

    def on_due(self, context: int) -> None:
        counts, blocks = self._counts, self._blocks
        with self._lock, without_function_modes(), without_dispatch_modes():
            # After a backward has freed the graph, the record starts afresh.
            if counts.has_emptied or blocks.wants_cut(context, self._recorder.history):
                is_fresh, counts.has_emptied = counts.has_emptied or not counts.storages, False
                self._recorder.cut()
                if is_fresh or not blocks.merges:
                    self._recorder.sever(sys.maxsize)
                blocks.cut(context, self._recorder.history, is_fresh=is_fresh)
                self._stop_replaying(self._pinning.wasteful(self._recorder, is_final=False))
                blocks.thin()
                self._room.after_cut()
                self._usage.note_forward()
            blocks.set_thresholds()

    def make_room(self, incoming: int) -> None:
        with self._lock, without_function_modes(), without_dispatch_modes():
            self._usage.note_forward()
            self._room.before_operator(incoming)

    def _stop_replaying(self, wasteful: Iterator[tuple[int, int]]) -> None:
        for index, saved_bytes in wasteful:
            span = self._blocks.span(index)
            if saved_bytes:
                with self._replaying():
                    self._restorer.restore_all(span)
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
        if is_called_by_compiled_code():  # Its kernels write to these results unseen.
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

    def why_not_gathered(self, count: int) -> str | None:
        """The result is no larger than the results that were collected for it, and is one value."""
        return reasons.GATHERED if count > _MANY_RESULTS else None

    def snapshot(self, tensor: Tensor) -> Tensor | None:
        with without_function_modes(), without_dispatch_modes():
            return self._storer.snapshot(tensor)

    def store(self, value: "Value", tensor: Tensor, base: Tensor) -> None:
        with without_function_modes():
            self._storer.store(value, tensor, base)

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
            if draws.Mask.can_stand_for(repeat, result) and self._room.keeps_mask(
                result.numel() // 8
            ):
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
            for part in [] if is_wrapped(tensor) else self.parts(tensor):
                self._counts.count(part)
        return _Unusual(held, version(held), held is tensor, counted)

    def unpack_unusual(self, packed: _Unusual, checks_version: bool) -> Tensor:
        if checks_version and version(packed.tensor) != packed.version:
            raise errors.version(packed.tensor.shape)
        return packed.tensor

    def identity_of_unusual(self, packed: _Unusual) -> Tensor | None:
        return packed.tensor if packed.is_original else None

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

    def restore(self, packed: Any, position: int, mass: int, is_stored: bool) -> None:
        if is_capturing_a_graph():
            raise errors.capturing()
        with self._lock, without_function_modes(), without_dispatch_modes():
            if not self._restorer.is_recording:
                self._stop_replaying(self._pinning.passed(self._recorder, position))
            with self._replaying():
                if is_stored:
                    self._restorer.load(packed, position, mass)
                else:
                    first, _ = self._restorer.replay(packed, position, mass)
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

    def store_state(self, position: int, mass: int, state: list[tuple["Value", Tensor]]) -> None:
        self._storer.insert_cut(position, mass, state)

    def refusal(self, cause: str, *details: Any) -> Exception:
        return getattr(errors, cause)(*details)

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
