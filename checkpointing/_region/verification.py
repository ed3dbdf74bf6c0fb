"""Compares what a region's replay saves and returns with what its forward pass did."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._tensors import dense_part, is_plain
from .._torch.graph import Node, function_of
from .._torch.node_names import is_compiled, name_of
from .._torch.rerunning import saved_workspaces
from .._verify.compare import Comparison
from .._verify.readback import Sketch
from .._verify.sketch import sketch_each, sketch_on_host
from .saved import Saved

_BATCH_BYTES = 1 << 22  # An accelerator copies about this much at a time to sketch it.
_MOST_PARTS = 16  # Each part of a large tensor costs kernels of its own.


def mismatch(what: str) -> CheckpointError:
    return CheckpointError(
        f"replaying a checkpoint gave a different {what} than the forward pass. The function reads "
        "something that has changed since, or draws from a generator that was not restored. Pass "
        "what changes as an argument, give it to preserve=[...], or use "
        "checkpointing.rematerialize, which runs the Python only once."
    )


def graph_mismatch() -> CheckpointError:
    return CheckpointError(
        f"{mismatch('autograd graph')} If the function calls code under torch.compile, Dynamo may "
        "have run another graph in the replay, as it does when that code appends to a list or "
        "calls is_recomputing(). Move that out of the compiled code."
    )


def sketches_of(tensors: Sequence[Tensor]) -> list[list[Sketch]]:
    """For each tensor, a sketch of each of its parts."""
    if all(tensor.is_cpu and is_plain(tensor) for tensor in tensors):
        return [[sketch_on_host(t.detach() if t.requires_grad else t)] for t in tensors]
    parts = [_parts(tensor.detach()) for tensor in tensors]
    batches = _batches([part for some in parts for part in some])
    sketches = iter([sketch for batch in batches for sketch in sketch_each(batch)])
    return [[next(sketches) for _ in some] for some in parts]


def _parts(tensor: Tensor) -> Sequence[Tensor]:
    if not is_plain(tensor):
        tensor = dense_part(tensor)
    if tensor.is_cpu or tensor.nbytes <= _BATCH_BYTES:
        return [tensor]
    count = min(_MOST_PARTS, -(-tensor.nbytes // _BATCH_BYTES))
    return tensor.chunk(count, max(range(tensor.dim()), key=tensor.size))


def _batches(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    batch, size = list[Tensor](), 0
    for tensor in tensors:
        if batch and size + tensor.nbytes > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(tensor)
        size += tensor.nbytes
    yield batch


def compare(
    comparison: Comparison, then: list[Sketch], now: list[Sketch], dtype: torch.dtype, what: str
) -> None:
    def refusal(error: float) -> CheckpointError:
        return mismatch(f"{what} (relative difference {error:.2g})")

    for expected, actual in zip(then, now):
        is_exact = dtype.is_floating_point or dtype.is_complex or isinstance(actual, Tensor)
        # On an accelerator, rounding may rightly change a few elements of a mask or an index.
        comparison.compare(expected, actual, dtype if is_exact else torch.float16, refusal)


def may_be_uninitialised(saved: Saved, node: Node | None) -> bool:
    """Whether it may be a kernel's workspace, its padded statistics or its unused random seed.

    Those are not compared. What the kernel has made of them shows in later tensors or the results.
    """
    if saved.requires_grad or node is None:
        return False
    _, dtype, device = saved.metadata
    if function_of(node) is None:
        return any(packed is saved for packed in saved_workspaces(node))
    is_integer = not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
    return is_integer or (device.type != "cpu" and is_compiled(name_of(node)))
