"""The ways in which a replay is refused, each with its cause and its remedy."""

from collections.abc import Collection, Sequence

from .._errors import CheckpointError
from .._operators import Operator

_WHY_DIFFERENT = (
    "A tensor was changed where PyTorch cannot see it: through .data or NumPy after the region, or "
    "by a foreign kernel that writes to an existing tensor. Update a clone, or register the kernel "
    "with torch.library.custom_op. If a custom operator has a state of its own, name it in keep=. "
    "If another thread draws random numbers meanwhile, give it a generator of its own. If kernels "
    "are not deterministic and the code amplifies that, use "
    "torch.use_deterministic_algorithms(True)."
)


class NotGathered(CheckpointError):
    """A replay needs a weight that is not in memory at present."""


def version(shape: Sequence[int]) -> CheckpointError:
    return CheckpointError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of shape {tuple(shape)} that autograd saved inside rematerialize. "
        "Call backward before the update, or update out of place."
    )


def difference(made_by: Operator | None, custom: Collection[str], amount: float) -> CheckpointError:
    what = "saved tensor" if made_by is None else f"result of {made_by.name}"
    suspects = f"; its custom operators are {', '.join(sorted(custom))}" if custom else ""
    return _different(f"gave another {what}", f"relative difference {amount:.2g}{suspects}")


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
        "that code cannot be replayed. Free it after backward, or inside the region."
    )


def not_gathered() -> NotGathered:
    return NotGathered(
        "a replay needs a weight that was released after its layer's forward, and that no hook has "
        "gathered again. That happens if a loss uses a tensor that the layer has not returned. "
        "Return it, give the layer reshard_after_forward=False, or name the layer in keep=."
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
