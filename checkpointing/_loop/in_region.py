"""Makes a loop inside `rematerialize` one operation, so the region can drop what the loop keeps.

The operation's results are the stored states and the final state. A replay runs the steps again.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._storage import duplicate, open_tier
from .._tape import calls, errors, reasons
from .._tape.calls import unobserved_by
from .._tape.region import open_region
from .._tensors import covers_its_storage, is_plain, is_weight
from .._torch.modes import as_at_the_top_level
from .._tree import Nest, Structure, flatten
from .backward import BackwardPass
from .checkpoints import Checkpoints
from .gradients import Cotangents, Wanted
from .result import ForwardResult


class _Result(NamedTuple):
    position: int
    leaf: int
    shape: Sequence[int]
    strides: Sequence[int]


class LoopInRegion:
    """It is made before the loop runs. It does nothing outside a region."""

    def __init__(self, init: Any) -> None:
        self._region = region = open_region()
        if region is not None:
            self._tensors = flatten(init, open_modules=False).tensors
            self._values, self._effects = self._current_values(), region.usage.counts.effects

    def record(self, result: ForwardResult, final: Nest) -> None:
        """Records the loop as one operation of the region.

        One that has updated its initial state or called a collective keeps its stored states.
        """
        if (region := self._region) is None or region.usage.counts.effects != self._effects:
            return
        values, recorder = self._current_values(), region.recorder
        if any(now is None or now is not then for now, then in zip(values, self._values)):
            return
        checkpoints, results, tensors = result.checkpoints, [], []
        start, seen = checkpoints.copies_at(0), set[int]()
        seen.update(id(copy.untyped_storage()) for copy in start.values() if is_plain(copy))
        states = {position: checkpoints.copies_at(position) for position in checkpoints if position}
        with unobserved_by(recorder):
            for position, state in [
                *states.items(),
                (result.length, dict(enumerate(final.tensors))),
            ]:
                for leaf, tensor in state.items():
                    if self._is_own(tensor) and id(tensor.untyped_storage()) not in seen:
                        seen.add(id(tensor.untyped_storage()))
                        recorder.disown(tensor)
                        results.append(_Result(position, leaf, tensor.shape, tensor.stride()))
                        tensors.append(tensor)
        # The record must not hold the stored states, which hold the record.
        bare = dataclasses.replace(result, checkpoints=Checkpoints(open_tier(None)))
        weights = self._weights(result)
        again = functools.partial(_run_again, bare, weights, *checkpoints.layout_at(0), results)
        initial = [tensor.detach() for tensor in self._tensors]
        copies = {id(copy): duplicate(initial[leaf]) for leaf, copy in start.items()}
        packed = {key: recorder.pack(copy) for key, copy in copies.items()}
        calls.record(lambda: tensors, again, initial, (), result.length)
        stored = {id(copy) for state in states.values() for copy in state.values()}
        packed |= {id(tensor): recorder.pack(tensor) for tensor in tensors if id(tensor) in stored}
        checkpoints.lend(packed, recorder.unpack_unchecked)

    def _weights(self, result: ForwardResult) -> list[tuple[Tensor, int]]:
        """The weights that the steps can reach, which hooks may release, and their sizes now."""
        assert self._region is not None
        reached = *result.inputs.captured.values(), *result.replay.state.registry.tensors.values()
        with unobserved_by(self._region.recorder):
            storages = {t: t.untyped_storage() for t in reached if is_plain(t) and is_weight(t)}
        self._region.usage.weights_of_loops.update({id(s): s for s in storages.values()})
        return [(weight, storage.nbytes()) for weight, storage in storages.items()]

    def _current_values(self) -> list[Any]:
        assert self._region is not None
        recorder = self._region.recorder
        with unobserved_by(recorder):
            return [recorder.value_of(t) if is_plain(t) else None for t in self._tensors]

    def _is_own(self, tensor: Tensor) -> bool:
        """Whether a loop has made it, it covers its storage, and the region has not stored it."""
        assert self._region is not None
        value = self._region.recorder.value_of(tensor) if is_plain(tensor) else None
        is_new = value is not None and value.why_kept == reasons.LOOPS and value.stored is None
        return is_new and covers_its_storage(tensor) and not (tensor.is_conj() or tensor.is_neg())


def _run_again(
    result: ForwardResult,
    weights: list[tuple[Tensor, int]],
    structure: Structure,
    requires_grad: list[bool],
    results: list[_Result],
    initial: list[Tensor],
) -> list[Tensor]:
    if any(weight.untyped_storage().nbytes() < nbytes for weight, nbytes in weights):
        raise errors.not_gathered()
    result.check_inputs()
    found: list[Tensor] = []
    with as_at_the_top_level(), torch.no_grad(), result.replay.state.backward_pass():
        tensors = [duplicate(t).requires_grad_(flag) for t, flag in zip(initial, requires_grad)]
        steps = BackwardPass(result, Cotangents({}, {}), Wanted(result.inputs, []))
        steps.start_from(Nest(tensors, structure, {}))
        for position, leaf, shape, strides in results:
            tensor = steps.state_at(position).tensors[leaf]
            found.append(tensor.new_empty_strided(shape, strides).copy_(tensor))
    return found
