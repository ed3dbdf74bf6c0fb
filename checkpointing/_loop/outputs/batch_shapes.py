"""Objects in `y` that store the leading dimensions of their tensors: distributions, TensorDicts."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..._torch.objects import BATCH_SHAPE_ATTRIBUTES
from ..._tree import Part, Structure


def _batch_shapes(structure: Structure) -> Iterator[tuple[int, str, torch.Size]]:
    """Each stored batch shape, with its index among the parts and the path of its owner."""
    if any(isinstance(value, torch.Size) for value in structure.values()):
        for index, (path, part) in enumerate(structure.paths("y")):
            owner, _, name = path.rpartition(".")
            if name in BATCH_SHAPE_ATTRIBUTES and isinstance(part.detail, torch.Size):
                yield index, owner, part.detail


def check_stackable(structure: Structure, leaves: Sequence[Tensor], dim: int) -> None:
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


def stacked(structure: Structure, dim: int, length: int) -> Structure:
    """The structure of `length` stacked `y`s."""
    parts = list(structure.parts)
    for index, _, shape in _batch_shapes(structure):
        parts[index] = Part("value", torch.Size([*shape[:dim], length, *shape[dim:]]))
    return Structure(tuple(parts))
