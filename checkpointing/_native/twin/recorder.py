"""The half of the recorder that turns observed calls into operations."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._operators import Operator, describe, flat_results
from ..._tensors import covers_its_storage, storage_behind
from ..._torch import modes
from ..._torch.dispatch import DispatchMode, as_without_a_mode, hidden_from_dynamo
from ..._torch.graph import next_node_number
from ..._torch.objects import dispatches_in_python, is_in_custom_function, version
from .accounting import Account, Accountant
from .ledger import SMALL_SITE
from .record import Access, Argument, Blank, Counts, Input, Operation, Value
from .storages import Memory, Storages
from .views import versioned_base, view_of
from .watcher import Watcher


def _tensors_among(operator: Operator, arguments: Sequence[Any]) -> Iterator[Argument]:
    is_training = operator.training < 0 or arguments[operator.training]
    for position, argument in enumerate(arguments):
        access = Access.UPDATE if position in operator.written else Access.READ
        if is_training and position in operator.statistics:
            access = Access.STATISTICS
        for index, item in enumerate(flat_results(argument)):
            if isinstance(item, Tensor):
                yield Argument(item, position, None if item is argument else index, access)


def _covers_its_storage(target: Tensor, tensors: Sequence[Argument]) -> bool:
    """Whether writing all of `target` replaces all of its storage, which the call does not read."""
    storage = target.untyped_storage()
    uses = sum(other.tensor.untyped_storage() is storage for other in tensors)
    return uses == 1 and covers_its_storage(target)


def _with_index(argument: Any) -> Any:
    """A device without an index means the current one, which may be another in a replay."""
    if not isinstance(argument, torch.device) or argument.type in ("cpu", "meta"):
        return argument
    if argument.index is not None:
        return argument
    return torch.device(argument.type, torch.accelerator.current_device_index())


class Observer(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, policy: Any, counts: Counts) -> None:
        super().__init__()
        self.why_paused: str | None = None
        self._policy, self._counts, self._storages = policy, counts, Storages(policy.INPUT)
        self.kept_operators: list[Operator] = []
        self._accountant = Accountant(policy, counts, self._storages)
        self._is_open, self._cut_position, self._previous_cut_position = False, 0, 0
        self._node_at_latest_operator = -1  # The number that the next node had then.
        # For each of the latest operations, its context and how the bytes in use change before it.
        self._contexts: list[int] = []
        self._changes = [0]
        self._autocast: modes.AutocastState = []  # What the latest operator's kernel runs under.
        self._previous = (0, 0)  # The latest operator, and its recorded results' size.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise `torch.compile` would run everything eagerly.

    def start(self) -> None:
        self._is_open = True
        modes.push_dispatch_mode(self)

    def stop(self) -> None:
        self._is_open = False
        modes.remove_dispatch_mode(self)

    def cut(self) -> None:
        self._previous_cut_position, self._cut_position = self._cut_position, self._counts.operators

    def sever(self, position: int) -> None:
        self._storages.sever(position)

    def gradients_during(self, span: tuple[int, int]) -> tuple[int, int]:
        return self._accountant.gradients.during(*span)

    def has_made(self, tensor: Tensor) -> bool:
        storage = storage_behind(tensor)
        memory = None if storage is None else self._storages.find(storage)
        return memory is not None and not memory.is_input

    def history(self, length: int) -> tuple[list[int], list[int]]:
        excess = max(0, len(self._contexts) - length)
        del self._contexts[:excess], self._changes[:excess]
        return self._contexts, self._changes

    def is_observing(self) -> bool:
        return self._is_open and modes.is_dispatching_to(self)

    def unobserved(self) -> contextlib.AbstractContextManager[None]:
        return modes.without_dispatch_modes()

    def value_of(self, tensor: Tensor) -> Value | None:
        storage = storage_behind(tensor)
        return None if storage is None else self._checked(tensor).current(storage)

    def contents_of(self, tensor: Tensor) -> Any:
        return self._checked(tensor).contents

    def set_unknown(self, tensor: Tensor, why: str) -> None:
        self._checked(tensor).set_unknown(tensor.untyped_storage(), why)

    @hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = describe(op), kwargs or {}
        if torch.is_grad_enabled():
            self._node_at_latest_operator = next_node_number()
        if not self._is_open or (operator.is_view and not operator.written):
            return operator.call(*args, **kwargs)
        is_custom = operator.names and op.namespace != "aten"
        self._autocast = autocast = modes.autocast_state_without_a_mode(op) if is_custom else []
        with modes.without_function_modes(), modes.without_dispatch_modes():
            arguments = operator.in_order(args, kwargs)
            tensors = list(_tensors_among(operator, arguments))
            if operator.names and any(map(dispatches_in_python, types)):
                # The subclass runs first, and the operators that it calls come back here.
                self._finish_writes(operator, self._before_writes(tensors), self._policy.UNUSUAL)
                return NotImplemented
            outcome, account = self._begin(operator, arguments, tensors)
            targets = self._before_writes(tensors)
            if not operator.is_view:
                self._accountant.make_room(account)
        watcher = Watcher(self._counts)
        self._counts.effects += operator.has_effects
        try:
            with as_without_a_mode(op), modes.autocasting(autocast):
                if operator.is_opaque and all(
                    storage_behind(t.tensor) is not None for t in tensors
                ):
                    returned = watcher.call(op, [one.tensor for one in tensors], args, kwargs)
                else:
                    returned = operator.call(*args, **kwargs)
            if watcher.has_seen_effects and not isinstance(outcome, str):
                outcome = self._policy.EFFECTS
        except BaseException:
            outcome = self._policy.FOREIGN
            raise
        finally:
            with modes.without_function_modes(), modes.without_dispatch_modes():
                self._finish_writes(operator, targets, outcome)
        if not operator.is_view:
            with modes.without_function_modes(), modes.without_dispatch_modes():
                sizes = self._note_results(operator, flat_results(returned), outcome, watcher)
                operation = None if isinstance(outcome, str) else outcome
                self._accountant.close(account, operation, *sizes)
        return returned

    def _begin(
        self, operator: Operator, arguments: list[Any], tensors: list[Argument]
    ) -> tuple[Operation | str, Account | None]:
        """Returns the call's operation, or else why its results are kept."""
        if operator.is_view:
            return self._policy.FOREIGN, None
        devices = {one.tensor.device for one in tensors if storage_behind(one.tensor) is not None}
        devices.update(_with_index(a) for a in arguments if isinstance(a, torch.device))
        for device in devices:
            if device.type not in ("cpu", "meta"):
                self._policy.note_stream(device)
        counts, context = self._counts, hash((id(operator), self._previous))
        is_due = counts.running_total >= counts.due_total or counts.operators >= counts.due_position
        if (
            is_due or counts.has_emptied or context in counts.due_contexts
        ) and self.why_paused is None:
            self._policy.on_due(context, self._bytes_in_use(tensors))
        why = self._why_not_recorded(operator, arguments, tensors)
        # Compiled code allocates its buffers unseen, and they must not pass for inputs.
        for one in tensors if why == self._policy.COMPILED else ():
            storage = None if one.access is Access.READ else storage_behind(one.tensor)
            if storage is not None and self._storages.find(storage) is None:
                self._accountant.count(self._storages.meet(storage), storage, operator)
        is_plain = operator.names and all(storage_behind(t.tensor) is not None for t in tensors)
        account = self._accountant.open(operator, arguments, tensors) if is_plain else None
        return why or self._record(operator, arguments, tensors, context), account

    def _bytes_in_use(self, tensors: list[Argument]) -> int:
        storages = filter(None, (storage_behind(one.tensor) for one in tensors))
        values = [memory.value() for memory in map(self._storages.find, storages) if memory]
        made = [value.nbytes for value in values if value and value.position >= self._cut_position]
        return max([self._previous[1], *made])

    def _why_not_recorded(
        self, operator: Operator, arguments: list[Any], tensors: list[Argument]
    ) -> str | None:
        """Also finds out which of the targets the operator overwrites whole."""
        policy = self._policy
        if why := operator.why_kept or self.why_paused:
            return why
        if any(kept is operator for kept in self.kept_operators):
            return policy.ASKED
        if not torch.is_grad_enabled() and (why := policy.why_not_recorded_without_grad()):
            return why
        if any(storage_behind(one.tensor) is None for one in tensors):
            return policy.UNUSUAL
        for one in tensors if not (torch.is_grad_enabled() or operator.written) else ():
            if self._is_newly_kept(one.tensor):
                results = self._accountant.result_bytes(operator, arguments, tensors)
                if why := policy.why_not_read(one.tensor, results):
                    return why
        if operator.gathers and len(tensors) > 1 and (why := self._why_not_gathered(tensors)):
            return why
        for target in (one for one in tensors if one.access is Access.UPDATE):
            tensor, storage = target.tensor, target.tensor.untyped_storage()
            memory = self._checked(tensor)
            if not storage.resizable():
                return policy.FOREIGN
            may_fill = operator.scatters and memory.contents is not None
            fills = operator.overwrites or (may_fill and policy.fills(arguments))
            if fills and _covers_its_storage(tensor, tensors):
                target.access = Access.OVERWRITE
                self._uses_a_buffer(tensor, memory, writes=True)
                continue
            contents = memory.contents
            if contents is not None and not contents.allows_write(tensor, operator.overwrites):
                return policy.FOREIGN
            if self._uses_a_buffer(tensor, memory, writes=True):
                return policy.BUFFER
        return None

    def _is_newly_kept(self, tensor: Tensor) -> bool:
        """Whether the region has made it, cannot compute it, and reads it for the first time."""
        memory = self._storages.find(tensor.untyped_storage())
        if memory is None or memory.is_input or memory.is_read:
            return False
        memory.is_read, contents = True, memory.contents
        return bool(memory.why_kept or (contents and not contents.allows_read(tensor)))

    def _uses_a_buffer(self, tensor: Tensor, memory: Memory, *, writes: bool) -> bool:
        """Whether it is a small part of a storage that the program is filling part by part."""
        storage, earlier = tensor.untyped_storage(), self._previous_cut_position
        if 4 * tensor.nbytes > storage.nbytes():
            memory.last_whole_use, memory.partial_writes = self._counts.operators, 0
            memory.is_buffer = False
            return False
        if writes:
            memory.last_partial_write = self._counts.operators
            memory.partial_writes += 1
        is_candidate = memory.partial_writes and not memory.is_buffer
        if is_candidate and memory.current(storage).position < self._cut_position:
            is_long_unused = memory.last_whole_use < earlier
            memory.is_buffer = self._policy.is_buffer(memory.partial_writes, is_long_unused)
        return memory.is_buffer and memory.last_partial_write >= earlier

    def _why_not_gathered(self, tensors: list[Argument]) -> str | None:
        found = (self._storages.find(one.tensor.untyped_storage()) for one in tensors)
        made = [memory for memory in found if memory is not None and not memory.is_input]
        values = [memory.value() for memory in made if not memory.gathers]
        old = sum(value is None or value.last_read < self._cut_position for value in values)
        for memory in made:
            memory.gathers += 1
        return self._policy.why_not_gathered(old, len(made) - len(values)) if old > 1 else None

    def _record(
        self, operator: Operator, arguments: list[Any], tensors: list[Argument], context: int
    ) -> Operation:
        counts, policy = self._counts, self._policy
        constants = [list(a) if type(a) in (list, tuple) else _with_index(a) for a in arguments]
        if operator.non_blocking >= 0:
            constants[operator.non_blocking] = False
        operation = Operation(
            operator, counts.operators, counts.running_total, torch.is_grad_enabled(), constants
        )
        counts.operators += 1
        self._contexts.append(context)
        self._changes.append(0)
        for one in tensors:
            value: Value | Blank = Blank(one.tensor.untyped_storage().nbytes(), one.tensor.device)
            if one.access in (Access.READ, Access.UPDATE):
                value = self._read(one, operation)
            place = one.position, one.index_in_list
            operation.inputs.append(Input(*place, one.access, value, view_of(one.tensor)))
            if one.index_in_list is None:
                constants[one.position] = None
            else:
                constants[one.position][one.index_in_list] = None
        operation.flags = policy.flags(operator, tensors[0].tensor.dtype if tensors else torch.bool)
        if operator.has_repeater:
            with modes.autocasting(self._autocast):
                operation.repeat = policy.before_call(operator, arguments)
        return operation

    def _read(self, argument: Argument, operation: Operation) -> Value:
        """It may put a copy in the place of the argument's tensor."""
        tensor = argument.tensor
        memory = self._checked(tensor)
        if argument.access is Access.READ:
            if memory.contents is not None and not memory.contents.allows_read(tensor):
                memory.set_unknown(tensor.untyped_storage(), self._policy.FOREIGN)
            # PyTorch marks memory that NumPy shares as not resizable.
            if not tensor.untyped_storage().resizable() and not memory.is_trusted:
                snapshot = self._policy.snapshot(tensor)
                memory.is_trusted = snapshot is None
                tensor = argument.tensor = tensor if snapshot is None else snapshot
                memory = self._storages.of(tensor.untyped_storage())
            elif self._uses_a_buffer(tensor, memory, writes=False):
                tensor = argument.tensor = self._policy.copy_part(tensor)
                memory = self._storages.meet(tensor.untyped_storage())
                memory.set_unknown(tensor.untyped_storage(), self._policy.BUFFER)
        value = memory.current(tensor.untyped_storage())
        self._store_if_needed(tensor, memory, value)
        if value.why_kept is None and value.last_read >= 0:
            first = operation.position + 1 - len(self._contexts)
            if value.last_read + 1 >= first:
                self._changes[value.last_read + 1 - first] += value.nbytes
            self._changes[-1] -= value.nbytes
        value.last_read = operation.position
        return value

    def _store_if_needed(self, tensor: Tensor, memory: Memory, value: Value) -> None:
        crosses_a_cut = value.why_kept is None and value.last_read < self._cut_position
        if crosses_a_cut or (value.operation is None and value.stored is None):
            self._policy.store(value, tensor, versioned_base(tensor))
            if value.stored is not None:
                memory.owned = None

    def _checked(self, tensor: Tensor) -> Memory:
        """Its memory, with a new value if something other than an operator may have written it."""
        storage = tensor.untyped_storage()
        memory = self._storages.of(storage)
        has_changed = 0 <= memory.version < version(tensor)
        memory.version = max(memory.version, version(tensor))
        if (value := memory.value()) is not None:
            has_changed |= value.nbytes != storage.nbytes()
            has_changed |= value.why_kept is None and not storage.resizable()
        if has_changed:
            memory.set_unknown(storage, self._policy.FOREIGN)
        return memory

    def _before_writes(self, tensors: list[Argument]) -> list[tuple[int, Tensor, int]]:
        """Returns each plain tensor that will change, with its slot and its version."""
        targets = []
        for slot, one in enumerate(tensors):
            if one.access is not Access.READ:
                is_plain = storage_behind(one.tensor) is not None
                parts = [one.tensor] if is_plain else self._policy.parts(one.tensor)
                targets += [(slot, part, version(part)) for part in parts]
        for _, tensor, _ in targets:
            value = self._storages.of(tensor.untyped_storage()).value()
            if value is not None and value.stored is not None:
                value.stored.copy()
        return targets

    def _finish_writes(
        self, operator: Operator, targets: list[tuple[int, Tensor, int]], outcome: Operation | str
    ) -> None:
        for slot, tensor, version_before in targets:
            storage = tensor.untyped_storage()
            if self._storages.find(storage) is None:  # A loaded tensor has just been given it.
                self._accountant.count(self._storages.of(storage), storage, operator)
            memory = self._storages.of(storage)
            if not memory.is_input and memory.saved() is None:  # It may have been resized.
                self._counts.ledger.add(storage, SMALL_SITE)
            # The version usually rises only after this call has ended.
            memory.version = max(memory.version + 1, version_before + 1, version(tensor))
            if operator.is_view:
                continue
            contents = memory.contents
            memory.set_unknown(
                storage, outcome if isinstance(outcome, str) else self._policy.FOREIGN
            )
            if isinstance(outcome, str) or outcome.inputs[slot].access is Access.STATISTICS:
                continue
            if contents is not None and outcome.inputs[slot].access is Access.UPDATE:
                memory.contents = contents.after_write(tensor)
            memory.set_value(Value(storage.nbytes(), outcome, ~slot))

    def _note_results(
        self, operator: Operator, results: list[Any], outcome: Operation | str, watcher: Watcher
    ) -> tuple[int, int]:
        """Returns the bytes that are new, and the part of them that is a workspace."""
        nbytes, workspace, in_function = 0, 0, is_in_custom_function()
        for index, result in enumerate(results):
            storage = storage_behind(result) if isinstance(result, Tensor) else None
            if storage is None or self._storages.find(storage) is not None:
                continue
            memory = self._storages.meet(storage)
            memory.is_from_function, nbytes = in_function, nbytes + storage.nbytes()
            self._accountant.count(memory, storage, operator)
            if isinstance(outcome, str):
                memory.gradient_since = self._counts.operators  # That is the call's position too.
                memory.set_unknown(storage, outcome)
                continue
            memory.contents = operator.contents_in_function if in_function else operator.contents
            memory.set_value(value := Value(storage.nbytes(), outcome, index))
            has_gaps = operator.leaves_gaps and watcher.may_have_gaps(result, index)
            value.is_incomplete |= index == 0 and has_gaps
            value.is_workspace = index > 0 and (operator.has_workspace or has_gaps)
            workspace += value.nbytes * value.is_workspace
            memory.version = version(result)
        self._previous = id(operator), 0 if isinstance(outcome, str) else nbytes
        if isinstance(outcome, Operation) and outcome.repeat:
            first = results[0] if results and isinstance(results[0], Tensor) else None
            outcome.repeat = self._policy.after_call(outcome.repeat, first)
        return nbytes, workspace
