"""The dispatch mode that records operators."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._tensors import may_repeat_elements
from .._torch.compiler import is_called_by_compiled_code
from .._torch.dispatch import DispatchMode, hidden_from_dynamo
from .._torch.graph import backward_id
from .._torch.modes import kernel_flags, without_modes
from .._torch.objects import (
    is_in_custom_function,
    version,
)
from . import operators
from .draws import RandomState
from .operators import Operator
from .placement import Placement
from .replay import Blank, results_of
from .saved import Packed, SavedTensors
from .storages import Storages
from .values import (
    COMPILED,
    INPUT,
    PLAIN,
    UNUSUAL,
    Memory,
    Operation,
    Value,
    storage_behind,
    view_for,
)

_WITHOUT_GRAD = "results made without grad while nothing was saved"
_WRITE_ONLY = "buffers that are filled across blocks"


class _Unusual(Exception):
    """A tensor is not a plain window on a storage."""


class Recorder(DispatchMode):
    """Records one region of one thread. It never looks at the user's Python objects."""

    supports_higher_order_operators = True

    def __init__(self, placement: Placement, saved: SavedTensors) -> None:
        super().__init__()
        self.placement, self.saved, self.storages = placement, saved, Storages(placement)
        self.position = 0
        self._why_paused: str | None = None  # While it is set, results are kept for that reason.
        self._finder, self._memories = placement.finder, self.storages.memories
        self._cut_position = self._cut_mass = 0
        self._flags = kernel_flags()
        self._previous: tuple[int, int] = (0, 0)  # The latest operator, and the size of its result.
        self._unrecorded_backward: int | None = None
        self.is_open = True
        saved.on_replay = self._after_replay

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise `torch.compile` would run everything eagerly.

    @hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = operators.known.get(id(op)) or operators.describe(op), kwargs or {}
        if not self.is_open or (operator.is_view and not operator.written):
            return operator.call(*args, **kwargs)
        if operator.is_view:  # Like `t_`, it raises the version but changes no value.
            return self._run_in_place_view(operator, args, kwargs)
        if types and operator.positions and any(kind not in PLAIN for kind in types):
            return NotImplemented  # The subclass runs first, and its own operators come back here.
        if self.saved.has_emptied:  # A backward has freed the graph, so the record starts afresh.
            self._cut()
        grad_mode = torch.is_grad_enabled()
        why = (
            operator.why_kept
            or self._why_paused
            or (None if grad_mode else self._why_not_recorded())
        )
        if why is None:
            try:
                return self._record(operator, args, kwargs, grad_mode)
            except _Unusual:
                why = UNUSUAL
        return self._run_unrecorded(operator, args, kwargs, why)

    def _why_not_recorded(self) -> str | None:
        """Why an operator that runs without grad is not recorded, if it is not."""
        if is_called_by_compiled_code():  # Its kernels write to these results unseen.
            return COMPILED
        is_idle = not (self.saved.count or is_in_custom_function())
        is_idle = is_idle or backward_id() == self._unrecorded_backward
        return _WITHOUT_GRAD if is_idle or torch.is_inference_mode_enabled() else None

    def _record(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], grad_mode: bool
    ) -> Any:
        placement, position, context = self.placement, self.position, (id(operator), self._previous)
        block_bytes = self.saved.mass - self._cut_mass + self.storages.stored_bytes
        is_due = block_bytes >= placement.due_bytes or position >= placement.due_position
        if is_due and placement.wants_cut(position, block_bytes, context):
            self._cut()
        targets = self._targets(operator, args, kwargs) if operator.written else {}
        if any(self._is_write_only(*target) for target in targets.values()):
            return self._run_unrecorded(operator, args, kwargs, _WRITE_ONLY)

        operation = Operation()
        operation.operator, operation.keywords = operator, tuple(kwargs)
        operation.position, operation.mass, operation.grad_mode = (
            position,
            self.saved.mass,
            grad_mode,
        )
        operation.inputs, operation.stored = [], []
        self._finder.contexts.append(context)
        self._finder.changes.append(0)
        self.position = placement.usage.operators = position + 1
        blanks = self._blanks(operator, targets, args) if targets and operator.overwrites else {}
        arguments = operation.arguments = [*args, *kwargs.values()]
        for number, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                arguments[number] = None
                self._read(operation, number, None, argument, targets, blanks)
            elif type(argument) in (list, tuple) and argument and type(argument[0]) is not int:
                arguments[number] = list(argument)
                for index, item in enumerate(argument):
                    if isinstance(item, Tensor):
                        arguments[number][index] = None
                        self._read(operation, number, index, item, targets, blanks)
        if operator.is_flagged or torch.get_default_dtype() is not self._flags[-1]:
            self._flags = self._flags if (flags := kernel_flags()) == self._flags else flags
        operation.flags = self._flags
        is_random = operator.is_random and operator.draws(args, kwargs)
        operation.random = RandomState.before(operator, args, kwargs) if is_random else None
        operation.written = [
            blanks.get(key) or memory.value for key, (_, memory) in targets.items()
        ]
        for _, memory in targets.values():
            self.storages.before_write(memory)

        returned = operator.call(*args, **kwargs)

        for number, (tensor, memory) in enumerate(targets.values()):
            self._note_write(operation, number, tensor, memory)
        size = 0
        for number, result in enumerate(
            (returned,) if type(returned) is Tensor else results_of(returned)
        ):
            if (
                type(result) is Tensor
                and (storage := storage_behind(result)) is not None
                and id(storage) not in self._memories
            ):
                memory = self.storages.meet(storage, Value(storage.nbytes(), operation, number), 0)
                size += memory.value.nbytes
                if operator.is_uninitialised:
                    memory.unwritten = memory.value.nbytes
                elif operator.may_make_a_buffer and is_in_custom_function():
                    memory.unwritten = -1  # Any operator's write shows what the buffer is for.
        self._previous = id(operator), size
        return returned

    def _read(
        self,
        operation: Operation,
        argument: int,
        index: int | None,
        tensor: Tensor,
        targets: Mapping[int, Any],
        blanks: Mapping[int, Blank],
    ) -> None:
        """Makes `tensor` an input of `operation`."""
        if type(tensor) not in PLAIN or (storage := storage_behind(tensor)) is None:
            raise _Unusual
        if (key := id(storage)) in blanks:
            operation.inputs.append((argument, index, blanks[key], view_for(tensor)))
            return
        memory = self._memories.get(key) or self.storages.of(storage)
        is_shared = not storage.resizable()  # That is how PyTorch marks memory that NumPy has.
        if key not in targets:
            memory.was_read, writes = True, memory.writes
            if is_shared or memory.unwritten or (writes is not None and version(tensor) > writes):
                self.storages.check(tensor, memory)
            if is_shared:
                tensor = self.storages.snapshot(tensor, memory)
                memory = self.storages.of(tensor.untyped_storage())
        value = memory.value
        operation.inputs.append((argument, index, value, view_for(tensor)))
        if value.position < self._cut_position and self.placement.stores(value, operation):
            operation.stored.append(self.storages.store(tensor, memory))
        if value.why_kept is None:
            self._finder.note_read(value.nbytes, value.last_read, operation.position)
            value.last_read = operation.position

    def _targets(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[int, tuple[Tensor, Memory]]:
        """The tensors that `operator` writes to, with their memories, by the storage's id."""
        targets = {}
        for tensor in operator.written_tensors(args, kwargs):
            if (storage := storage_behind(tensor)) is None:
                raise _Unusual
            memory = self.storages.of(storage)
            if memory.unwritten < 0:
                memory.unwritten = 0
            unwritten = memory.unwritten * operator.overwrites
            memory.unwritten -= unwritten
            self.storages.check(tensor, memory)
            memory.unwritten = unwritten
            targets[id(storage)] = tensor, memory
        return targets

    def _is_write_only(self, tensor: Tensor, memory: Memory) -> bool:
        """Whether it is a part of an old buffer, as in `out[t] = y`, that each block would copy."""
        cuts, value = self.placement.cuts, memory.value
        is_old = value.position < cuts[max(0, len(cuts) - 2)].position
        return is_old and not memory.was_read and 2 * tensor.nbytes <= value.nbytes

    def _blanks(
        self, operator: Operator, targets: Mapping[int, tuple[Tensor, Memory]], args: Sequence[Any]
    ) -> dict[int, Blank]:
        """The targets that `operator` overwrites whole, and does not also read."""
        sources = args[1:] if operator.written[0][0] == 0 else args
        tensors = [
            t for a in sources for t in (a if isinstance(a, list) else [a]) if isinstance(t, Tensor)
        ]
        read = {id(storage_behind(tensor)) for tensor in tensors}
        return {
            key: Blank(memory.value.nbytes, tensor.device)
            for key, (tensor, memory) in targets.items()
            if key not in read
            and tensor.nbytes == memory.value.nbytes
            and not may_repeat_elements(tensor)
        }

    def _note_write(
        self, operation: Operation, number: int, tensor: Tensor, memory: Memory
    ) -> None:
        self.storages.replace(memory, Value(tensor.untyped_storage().nbytes(), operation, ~number))
        memory.unwritten = max(0, memory.unwritten - tensor.nbytes)
        if memory.writes is not None:
            memory.writes += 1

    def _run_in_place_view(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        returned = operator.call(*args, **kwargs)
        memory = self._memories.get(id(storage_behind(args[0])))
        if memory is not None and memory.writes is not None:
            memory.writes = max(memory.writes, version(args[0])) + 1
        return returned

    def _run_unrecorded(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], why: str
    ) -> Any:
        """Runs an operator that no replay will repeat, so its results must be kept if needed."""
        storages = [storage_behind(tensor) for tensor in operator.written_tensors(args, kwargs)]
        memories = [m for s in storages if (m := self._memories.get(id(s))) is not None]
        for memory in memories:
            self.storages.before_write(memory)
        returned = operator.call(*args, **kwargs)
        for memory in memories:
            if (storage := memory()) is not None:
                kept = INPUT if memory.value.why_kept == INPUT else why
                self.storages.replace(memory, Value(storage.nbytes(), why_kept=kept))
                memory.writes, memory.unwritten = None, 0
        for result in results_of(returned):
            storage = storage_behind(result) if type(result) is Tensor else None
            if storage is not None and id(storage) not in self._memories:
                self.storages.meet(storage, Value(storage.nbytes(), why_kept=why))
        return returned

    def _cut(self) -> None:
        saved, placement = self.saved, self.placement
        is_fresh, saved.has_emptied = saved.has_emptied or not saved.count, False
        self.storages.end_block(sever=is_fresh or not placement.merges)
        self._cut_position, self._cut_mass = self.position, saved.mass
        placement.cut(self.position, saved.mass)
        if is_fresh:
            placement.forget_cuts()

    def _after_replay(self, packed: Packed, bases: Mapping[Value, Tensor]) -> None:
        """A backward inside the region has needed a replay."""
        if not torch.is_grad_enabled():  # It is a long one, whose gradients are not worth a record.
            self._unrecorded_backward = backward_id()
            return
        self.placement.note_early_use(self.saved.mass - packed.mass)
        for value, base in bases.items():
            if id(storage := base.untyped_storage()) not in self._memories:
                self.storages.meet(storage, value)

    @contextlib.contextmanager
    def pausing(self, why: str) -> Iterator[None]:
        outer, self._why_paused = self._why_paused, why
        try:
            yield
        finally:
            self._why_paused = outer

    def close(self) -> None:
        self.is_open, self.saved.on_replay = False, None
        with without_modes():
            self.storages.close()
