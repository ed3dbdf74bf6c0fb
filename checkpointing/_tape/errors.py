"""The ways in which a replay is refused, each with its cause and its remedy."""

from collections.abc import Sequence

from .._errors import CheckpointError
from .._operators import Operator

_SHARDED = (
    "If a layer is under fully_shard, give it reshard_after_forward=False, or shard only a module "
    "around the rematerialized code."
)
_WHY_DIFFERENT = (
    "A tensor was changed where PyTorch cannot see it: through .data or NumPy after the region, or "
    "by a foreign kernel that writes to an existing tensor. Update a clone, or register the kernel "
    "with torch.library.custom_op. If another thread draws random numbers meanwhile, give it a "
    f"generator of its own. {_SHARDED} If kernels are not deterministic and the code "
    "amplifies that, use torch.use_deterministic_algorithms(True)."
)


def version(shape: Sequence[int]) -> CheckpointError:
    return CheckpointError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of shape {tuple(shape)} that autograd saved inside rematerialize. "
        "Call backward before the update, or update out of place."
    )


def difference(made_by: Operator | None, amount: float) -> CheckpointError:
    what = "saved tensor" if made_by is None else f"result of {made_by.name}"
    return _different(f"gave another {what}", f"relative difference {amount:.2g}")


def size(made_by: Operator) -> CheckpointError:
    return _different(f"gave another result of {made_by.name}", "it has another size")


def failure(error: Exception) -> CheckpointError:
    return _different("gave another outcome", f"an operator raised {type(error).__name__}: {error}")


def lost() -> CheckpointError:
    return CheckpointError(
        "a value that the rematerialized code needs was not recorded, since an error or an "
        "interrupt inside the region was caught. Run the forward pass again."
    )


def updated(nbytes: int) -> CheckpointError:
    return CheckpointError(
        f"a tensor of {nbytes:,} bytes that the rematerialized code read was updated in place "
        "before backward, so that code cannot be replayed. Call backward first, update a clone, or "
        "move the update inside rematerialize, on the same thread."
    )


def freed() -> CheckpointError:
    return CheckpointError(
        "the memory of a tensor that the rematerialized code read was freed before backward, so "
        f"that code cannot be replayed. {_SHARDED}"
    )


def capturing() -> CheckpointError:
    return CheckpointError(
        "rematerialize cannot run while a CUDA graph is being captured, since it copies and "
        "verifies tensors on the host. Capture the code outside the region, or give block_size=0."
    )


def _different(what: str, detail: str) -> CheckpointError:
    return CheckpointError(
        f"replaying the rematerialized code {what} than the forward pass ({detail}). "
        f"{_WHY_DIFFERENT}"
    )
