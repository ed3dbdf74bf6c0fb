"""Stacks the `y`s that the steps return, and refuses those that cannot be stacked early."""

import itertools
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._errors import CheckpointError
from ..._tensors import is_plain
from ..._torch.objects import (
    BATCH_SHAPE_ATTRIBUTES,
    address_of,
    is_transformed,
    is_view,
    storage_addresses,
    version,
    version_alias,
    versions,
)
from ..._tree import Part, Structure, flatten, tensors_in
from ..._verify.compare import first_difference
from ..axis import Axis
from ..boundary.listed import Listed

# The two commonest structures of `y`. They are recognised by identity, without flattening.
_TENSOR, _NOTHING = flatten(torch.empty(0, device="cpu")).structure, flatten(None).structure
_NEGLIGIBLE = 1 << 12  # A `y` may keep alive this many bytes more than twice its own.
_LIST = "Pass stack=False to get them as a list."


# A leaf of a `y` that was collected, and that a later step could still update in place: a tensor
# with its version counter, its version then, its number (`step * leaves per step + index`), and its
# storage if the tensor lacks that. This is a plain tuple, since one is made in every step.
_Watched = tuple[Tensor, int, int, weakref.ref[Any] | None]
_Released = tuple[weakref.ref[Tensor], int, int]  # The leaf itself, its version and its number.


class Stacker:
    """Checks that every `y` is like the first, and stacks the `y`s of one call of a block.

    The plain loop stacks its `y`s at the end, after any in-place update by a later step. They are
    stacked earlier here, so such an update is refused.
    """

    stacks = True
    listed: Listed | None = None  # Only a `Lister` has this, in a forward pass that makes a node.

    def __init__(self, axis: Axis) -> None:
        self.structure: Structure | None = None  # That of `y`, once a step has run.
        self.watching = True  # Whether to look for in-place updates.
        self.latest: list[Tensor] = []  # The last step's leaves, detached, while it is watching.
        self.axis = axis
        self._slots: list[tuple[torch.Size, torch.device]] = []  # One for each leaf of `y`.
        self._watched: list[_Watched] = []
        # The leaves of the latest call, and earlier ones that outlived theirs, as a weight does.
        self._released: list[_Released] = []
        self._held_elsewhere: dict[int, _Released] = {}
        self._has_storages = False
        # A detached slice is no view, so each call looks at the memory of its first step's leaves.
        self._may_be_slices = self._saw_slice = False

    def first_leaf(self, start: int) -> int:
        """The number of the first leaf that a call from that step returns."""
        return 0

    def path(self, leaf: int) -> str:
        assert self.structure is not None
        return self.structure.path("y", leaf)

    def begin(self) -> None:
        """A call of the block begins."""
        self._may_be_slices = True
        self._has_storages = self.structure is not _NOTHING and not (
            torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed()
        )

    def collect(self, y: Any, step: int) -> list[Tensor]:
        """The leaves of one step's `y`. A small slice is copied, so that it keeps no more alive."""
        if type(y) is Tensor and self.structure is _TENSOR:
            leaves = [y]
            if not (self._may_be_slices or is_view(y)):  # Most steps end here.
                if self.watching:
                    self._watched.append((y, version(y), step, None))
                return leaves
        elif y is None and self.structure is _NOTHING:
            return []
        else:
            leaves = self.leaves(y, step)
        number = step * len(leaves)
        for index, leaf in enumerate(leaves):
            alias, storage = leaf, None
            if (self._may_be_slices or is_view(leaf)) and self._is_slice(leaf):
                leaves[index], self._saw_slice = leaf.clone(), True
                alias, storage = version_alias(leaf), weakref.ref(leaf.untyped_storage())
            if self.watching:
                self._watched.append((alias, version(leaf), number + index, storage))
        self._may_be_slices = self._saw_slice
        return leaves

    def _is_slice(self, y: Tensor) -> bool:
        is_readable = self._has_storages and is_plain(y)
        return is_readable and y.untyped_storage().nbytes() > 2 * y.nbytes + _NEGLIGIBLE

    def leaves(self, y: Any, step: int) -> list[Tensor]:
        leaves, structure, _ = flatten(y, share=False, lift=_number_as_tensor)
        if self.structure is None:
            self._learn(leaves, structure, step)
        elif (path := first_difference(self.structure, structure, "y")) is not None:
            raise ValueError(
                f"the ys cannot be stacked: {path} of step {step} is unlike step 0's. {_LIST}"
            )
        return leaves

    def stack(self, ys: list[Tensor], carry: Any, start: int) -> list[Tensor]:
        """One window for each leaf of `y`, from what was collected from step `start` on."""
        if not ys:
            return []
        width = len(self._slots)
        if self.watching:
            self._check_watched()
            self._keep_watching(carry)
            self.latest = [y.detach() for y in ys[-width:]]
        self._check_slots(ys[:width], start * width)
        try:
            return [self.axis.join(ys[index::width]) for index in range(width)]
        except RuntimeError:
            self._check_slots(ys, start * width)
            raise

    def to_keep(self, windows: Sequence[Tensor], start: int) -> list[Tensor]:
        """What the forward pass keeps of the windows that begin at the step `start`."""
        return [window.detach() if window.requires_grad else window for window in windows]

    def unite(self, pieces: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """The leaves for all the steps, from what consecutive calls have returned."""
        return [self.axis.unite(leaf) for leaf in zip(*pieces)]

    def build(self, ys: Sequence[Tensor]) -> Any:
        """What `scan` returns for those leaves."""
        if self.structure is None:
            return None
        length = ys[0].shape[self.axis.dim] if ys else self.axis.length or 0
        return _stacked(self.structure, self.axis.dim, length).build(ys)

    def finish(self) -> None:
        """Stops watching: a replay updates in place only what the forward pass did."""
        self._check_watched()
        for reference, then, number in (*self._held_elsewhere.values(), *self._released):
            if (y := reference()) is not None and version(y) != then:
                raise self._overwritten(number)
        self._watched, self._released, self._held_elsewhere = [], [], {}
        self.latest, self.watching = [], False

    def _learn(self, leaves: list[Tensor], structure: Structure, step: int) -> None:
        for path, leaf in structure.leaves("y"):
            if leaf.kind == "value" and isinstance(leaf.detail, (str, bytes)):
                raise TypeError(f"the ys cannot be stacked: {path} of step {step} is not a tensor")
        for index, tensor in enumerate(leaves):
            if not -tensor.dim() - 1 <= self.axis.dim <= tensor.dim():
                raise ValueError(
                    f"the ys cannot be stacked along dim={self.axis.dim}: "
                    f"{structure.path('y', index)} of step {step} has shape {tuple(tensor.shape)}"
                )
        self._slots = [(tensor.shape, tensor.device) for tensor in leaves]
        _check_batch_shapes(structure, leaves, self.axis.dim)
        if len(structure.parts) == 1 and (leaves or structure.values()[0] is None):
            structure = _TENSOR if leaves else _NOTHING
        self.structure = structure

    def _keep_watching(self, carry: Any) -> None:
        """Watches the last step's `y`, and the earliest `y` on each storage that the carry has."""
        for entry in self._released:
            if (y := entry[0]()) is not None:
                self._held_elsewhere.setdefault(id(y), entry)
        watched, width = self._watched, len(self._slots)
        aliases, thens, numbers, storages = zip(*watched)
        self._released = list(zip(map(weakref.ref, aliases), thens, numbers))
        places = set(range(len(watched) - width, len(watched)))
        if self._has_storages:
            addresses = storage_addresses(aliases)
            if any(storages):
                addresses = [address_of(s()) if s else a for a, s in zip(addresses, storages)]
            carried = set(storage_addresses(tensors_in(carry))) - {None}
            places.update(map(addresses.index, carried.intersection(addresses)))
        self._watched = [(aliases[i].detach(), *watched[i][1:]) for i in sorted(places)]

    def _check_slots(self, ys: list[Tensor], first: int) -> None:
        for number, (y, (shape, device)) in enumerate(zip(ys, itertools.cycle(self._slots)), first):
            if y.shape != shape or y.device != device:
                raise ValueError(
                    f"the ys cannot be stacked: {self._name(number)} has shape "
                    f"{tuple(y.shape)} on {y.device}, and step 0's has {tuple(shape)} on "
                    f"{device}. {_LIST}"
                )

    def _check_watched(self) -> None:
        if not self._watched:
            return
        aliases, thens, numbers, _ = zip(*self._watched)
        for number in itertools.compress(numbers, map(operator.ne, versions(aliases), thens)):
            raise self._overwritten(number)

    def _overwritten(self, number: int) -> CheckpointError:
        return CheckpointError(
            f"{self._name(number)} was updated in place by a later step, so what "
            "it holds depends on when the ys are stacked. Return a clone of it."
        )

    def _name(self, number: int) -> str:
        step, index = divmod(number, len(self._slots))
        return f"{self.path(index)} of step {step}"


def _number_as_tensor(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, (bool, int, float, complex)) else value


def _batch_shapes(structure: Structure) -> Iterator[tuple[int, str, torch.Size]]:
    """The batch shapes that a distribution or a TensorDict stores beside its tensors.

    Each comes with its index among the parts and the path of its owner.
    """
    if any(isinstance(value, torch.Size) for value in structure.values()):
        for index, (path, part) in enumerate(structure.paths("y")):
            owner, _, name = path.rpartition(".")
            if name in BATCH_SHAPE_ATTRIBUTES and isinstance(part.detail, torch.Size):
                yield index, owner, part.detail


def _check_batch_shapes(structure: Structure, leaves: Sequence[Tensor], dim: int) -> None:
    """Refuses an object whose tensors would no longer line up with each other once stacked."""
    for _, owner, shape in _batch_shapes(structure):
        for path, part in structure.leaves("y"):
            if part.kind == "tensor" and path.startswith(f"{owner}."):
                actual = leaves[part.detail].shape
                if not 0 <= dim <= len(shape) or actual[: len(shape)] != shape:
                    raise TypeError(
                        f"the ys cannot be stacked along dim={dim}: {owner} has the batch shape "
                        f"{tuple(shape)}, and {path} has shape {tuple(actual)}. Return its tensors "
                        "as y, and build it from them after the loop."
                    )


def _stacked(structure: Structure, dim: int, length: int) -> Structure:
    """The structure of `length` stacked `y`s."""
    parts = list(structure.parts)
    for index, _, shape in _batch_shapes(structure):
        parts[index] = Part("value", torch.Size([*shape[:dim], length, *shape[dim:]]))
    return Structure(tuple(parts))
