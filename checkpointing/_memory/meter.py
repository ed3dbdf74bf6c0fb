"""Measures the steps of a forward pass, and says what a schedule must allow for."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._loop.forward import ForwardPass
from .._loop.segment import Segment, Steps
from .._loop.static import FIRST_STEPS
from .._schedules import Mixed, OnlineMixed, Schedule
from .._tensors import SMALL, dense_part, nbytes, storage_of
from .._torch.graph import Node
from .._torch.objects import version
from .._tree import Nest
from .._verify.sketch import temporary_bytes
from .sizing import (
    Allocations,
    Storage,
    copy_bytes,
    gradients_in_flight,
    saved_casts,
    saved_storages,
    storage_bytes,
)

# Host memory, measured as resident size: a node with its saved variables and its entries in the
# tables of a running backward, and a tensor's header.
_NODE_BYTES, _TENSOR_BYTES = 1500, 450
# The working state has an array and its bytes, before and after a step, and so has the result.
_COPIES_OF_AN_ARRAY = 6
_SCALARS = 1 << 12  # This many bytes are set aside for losses, fingerprints and the like.


class Costs(NamedTuple):
    """Bytes on the compute device."""

    state: int = 0  # Each stored state takes this.
    step: int = 1  # Each recorded step takes this.
    fixed: int = 0  # The working state, the gradients and the temporaries take this.

    @property
    def least(self) -> int:
        return self.fixed + self.state + self.step

    def schedule(self, budget: int, length: int | None) -> Schedule:
        if length is None:
            return OnlineMixed(budget - self.fixed, self.state, self.step)
        return Mixed(length, budget - self.fixed, self.state, self.step)

    def widened(self, other: "Costs", factor: float = 1.0) -> "Costs":
        """Each cost that `other` exceeds becomes `factor` times that of `other`."""
        return Costs(*(int(new * factor) if new > old else old for old, new in zip(self, other)))


class Meter:
    """Finds the `Costs` of a loop from its steps.

    The graph and the state of every step are sized. Seeing its temporaries takes a function mode,
    which is slow, so those are watched in the first steps, on request, and at steps 16, 32 and on.
    """

    def __init__(self) -> None:
        self.costs = Costs()  # The most that any step has needed.
        self.step_bytes = 0  # What the latest step took to record.
        self.watch_next = False
        self._static = False
        self._device = "cpu"
        self._allocations: Allocations | None = None
        # The storages that would exist without the loop, and those that a step was charged for.
        self._outside: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._counted: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._initial: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()
        self._casts: dict[int, int] = {}  # The bytes that autocast caches, by the weight's id.
        self._previous: list[weakref.ref[Storage]] = []  # The state before the latest step.
        self._summary: tuple[int, ...] = ()  # A step with the same sizes needs no new costs.
        self._flight = 0  # The most that gradients add while backward crosses one step.
        self._temporaries = 0  # The most that a step allocates and frees again.
        self._unsaved = 0  # What a recorded step keeps alive besides its saved tensors.
        self._position = 0  # Where measuring stopped.
        self._arrays = (0, 0)  # The bytes of the state's NumPy arrays: all, and those that changed.
        self._latest_arrays: list[bytes] = []
        self._carried = 0  # The bytes of the state that the latest step saved for backward.

    @contextlib.contextmanager
    def watching(self, step: int) -> Iterator[None]:
        due = self.watch_next or step < FIRST_STEPS or (step >= 16 and step.bit_count() == 1)
        self._allocations = Allocations() if due and not self._static else None
        self.watch_next = False
        with self._allocations or contextlib.nullcontext():
            yield

    def claim(self, saved: Iterable[Storage]) -> list[Storage]:
        """Those of `saved` that the loop made and that nothing has been charged for."""
        new = [s for s in saved if s not in self._counted and s not in self._outside]
        self._counted.update(new)
        return new

    def _exempt_casts(self, nodes: Sequence[Node]) -> None:
        """Autocast casts a weight once for a whole recording, so no step is charged for that."""
        if self._casts:
            self._outside.update(s for leaf, s in saved_casts(nodes).items() if leaf in self._casts)

    def measure(self, forward: ForwardPass, segment: Segment, steps: Steps) -> None:
        """Raises `costs` to cover the latest steps of `segment`."""
        start, nodes = steps.start, steps.graph.nodes
        state, count, saved = segment.state.tensors, segment.stop - start, saved_storages(nodes)
        watched, self._allocations = self._allocations, None
        self._static = forward.loop.block.static
        if start == 0:
            self._initial.update(
                {
                    storage_of(tensor): version(tensor)
                    for tensor in forward.boundaries.initial.tensors
                }
            )
            self._outside.update(self._initial)
        elif start == 1:
            self._discount(saved.difference(map(storage_of, state)))
        previous, self._previous = self._previous, [weakref.ref(storage_of(t)) for t in state]
        skipped, self._position = start > self._position, segment.stop
        new = self.claim(saved)
        self._note_arrays(segment.state)
        summary = (
            *self._arrays,
            len(nodes),
            storage_bytes(new),
            nbytes(state),
            forward.replay.condition_draws.nbytes,
        )
        if watched is None and summary == self._summary:
            return
        self._summary = summary

        known = [
            *forward.loop.xs,
            *forward.replay.state.registry.tensors.values(),
            *forward.boundaries.captures.known(),
        ]
        self._outside.update(map(storage_of, known))
        kinds = {t.device.type for t in state} | {storage.device.type for storage in saved}
        self._device = min(kinds - {"cpu"}, default=self._device)
        if watched is not None:
            self._learn_casts(watched, forward, nodes)
            ys = forward.loop.block.stacker.latest
            self._learn_unsaved(watched, state, ys, previous, count)
            forward.replay.state.save()  # Only a snapshot shows which buffers change.
        self._exempt_casts(nodes)
        new = self._ours(new)
        # One node of kernels gives all the gradients at once, and those are counted as the sums.
        if count == 1 and not (forward.loop.settings.compile and self._static):
            self._flight = max(self._flight, gradients_in_flight(nodes, new))
        header = _TENSOR_BYTES if self._device == "cpu" else 0
        recorded = sum(storage.nbytes() + header for storage in new)
        if skipped:  # The step before had no graph, or it would have been charged for this state.
            recorded -= self._carried
        self._carried = sum(s.nbytes() + header for s in {*map(storage_of, state)} & {*new})
        if self._device == "cpu":
            recorded += _NODE_BYTES * len(nodes)
        # Backward trades each step's activations for the gradient of its `x`, and stacks those.
        xs = nbytes(x for x in self._here(forward.loop.xs) if x.requires_grad)
        x_gradients = 2 * xs // (forward.loop.axis.length or 1)
        self.step_bytes = max(1, -(-recorded // count) + self._unsaved, x_gradients)
        self.costs = self.costs.widened(self._costs(forward, self._here(state)))

    def _note_arrays(self, state: Nest) -> None:
        """A state holds an array as its bytes. Those of a large constant one are stored once."""
        arrays = [value for value in state.structure.values() if type(value) is bytes]
        earlier, self._latest_arrays = self._latest_arrays or arrays, arrays
        changed = [array for array in arrays if len(array) <= SMALL or array not in earlier]
        self._arrays = sum(map(len, arrays)), sum(map(len, changed))

    def _discount(self, saved: set[Storage]) -> None:
        """A storage that the first two steps both save existed before the loop, so it is free."""
        again = self._ours(storage for storage in saved if storage in self._counted)
        self._outside.update(again)
        self.costs = self.costs._replace(step=max(1, self.costs.step - storage_bytes(again)))

    def _learn_casts(
        self, watched: Allocations, forward: ForwardPass, nodes: Sequence[Node]
    ) -> None:
        if (
            forward.replay.state.contexts.autocast_dtype is not None
            and torch.is_autocast_cache_enabled()
        ):
            captured = set(map(id, forward.boundaries.captures.known()))
            for leaf, storage in saved_casts(nodes).items():
                # A cast that the function mode saw is the body's own, and is made in every step.
                if leaf in captured and storage not in watched.made:
                    self._casts[leaf] = storage.nbytes()

    def _learn_unsaved(
        self,
        watched: Allocations,
        state: Sequence[Tensor],
        ys: Sequence[Tensor],
        previous: list[weakref.ref[Storage]],
        count: int,
    ) -> None:
        """Finds what a step keeps alive besides saved tensors, and the size of its temporaries."""
        made = set(self._ours(watched.made))
        # A recording also holds each `y`, with all that it is a view of, and then their stack.
        held = set(map(storage_of, ys))
        if previous:  # Skip the first step, which may fill caches.
            # What outlives a step is held by nodes that do not show it, such as an inner loop's.
            alive = made.union(storage for ref in previous if (storage := ref()) is not None)
            held |= alive.difference(map(storage_of, state))
        unsaved = storage_bytes(s for s in self._ours(held) if s not in self._counted)
        self._unsaved = unsaved // count + nbytes(self._here(ys))
        kept = storage_bytes(s for s in made if s in held or s in self._counted)
        self._temporaries = max(self._temporaries, watched.peaks[self._device] - kept)

    def _costs(self, forward: ForwardPass, state: list[Tensor]) -> Costs:
        """What a stored state, a recorded step and all the rest take, given the latest `state`."""
        tier = forward.checkpoints.tier
        is_invariant = [self._initial.get(storage_of(t)) == version(t) for t in state]
        is_offloaded = [tier.offloads(t.detach()) for t in state]
        leaving = copy_bytes(t for t, gone in zip(state, is_offloaded) if gone)
        staying = [t for t, gone in zip(state, is_offloaded) if not gone]
        # A loop-invariant tensor is stored only once, and a large one then stays on its device.
        shares = [t.is_cpu or nbytes([t]) > SMALL for t in state]
        kept_once = [same and shared for same, shared in zip(is_invariant, shares)]
        invariant = copy_bytes(
            t for t, once, gone in zip(state, kept_once, is_offloaded) if once and not gone
        )
        returned = copy_bytes(
            t
            for t, once, gone in zip(state, kept_once, is_offloaded)
            if once and gone and nbytes([t]) > SMALL
        )
        stored = copy_bytes(staying) - invariant + forward.replay.state.nbytes
        storages = self._ours(set(map(storage_of, state)))
        working = max(copy_bytes(state), storage_bytes(storages))
        saved = storage_bytes(storage for storage in storages if storage in self._counted)
        cotangents = nbytes(t for t in state if t.requires_grad)
        sums = sum(
            dense_part(t.detach()).numel() * max(4, t.element_size())
            for t in self._here(forward.boundaries.captures.known())
        )
        largest = max((nbytes([t]) for t in state), default=0)  # Verification may copy it.
        if self._device != "cpu" and forward.loop.settings.verify:
            largest = temporary_bytes([dense_part(tensor.detach()) for tensor in state])
        # A recording has its first state and its casts beside it, and then one of these:
        while_stepping = working - invariant - saved + max(self._temporaries, largest)
        while_reversing = sums + self._flight
        fixed = (
            working + max(while_stepping, while_reversing) + sum(self._casts.values()) + _SCALARS
        )
        # All through backward, there are the loop's result and the gradients so far.
        fixed += (
            working + cotangents + sums + tier.in_flight * leaving + forward.replay.state.nbytes
        )
        fixed += returned + forward.replay.state.writes.working_bytes
        if self._device == "cpu":
            stored += _TENSOR_BYTES * (len(state) + 3) + self._arrays[1]
            fixed += _COPIES_OF_AN_ARRAY * self._arrays[0]
            fixed += forward.replay.condition_draws.nbytes
        return Costs(stored, self.step_bytes, fixed)

    def _here(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [tensor for tensor in tensors if tensor.device.type == self._device]

    def _ours(self, storages: Iterable[Storage]) -> list[Storage]:
        return [s for s in storages if s.device.type == self._device and s not in self._outside]
