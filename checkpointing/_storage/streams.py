"""Every stream call in the package, each with the hazard that it prevents.

Copies in both directions run on one side stream per device, shared by all loops. Its order is why
a reload follows its own offload, and why a host buffer can be reused with no wait.
"""

import functools
from collections.abc import Collection, Sequence

import torch
from torch import Tensor


def accelerator_in_use() -> torch.device | None:
    """The accelerator, if the program has initialised it."""
    if (accelerator := torch.accelerator.current_accelerator()) is None:
        return None
    backend = torch.get_device_module(accelerator)
    return accelerator if getattr(backend, "is_initialized", backend.is_available)() else None


def serves(device: torch.device) -> bool:
    """Whether `device` is an accelerator with memory of its own."""
    # Apple's GPU shares the host's memory, so offloading would free nothing.
    if device.type in ("cpu", "mps"):
        return False
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


def pinned(nbytes: int) -> Tensor:
    """Allocate page-locked memory, without which a copy blocks the host."""
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


def current_stream(device: torch.device) -> torch.Stream:
    """Never cached: backward runs on another thread, and callers may switch streams."""
    return torch.accelerator.current_stream(device)


@functools.cache
def side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def join(device: torch.device, used: Collection[torch.Stream]) -> None:
    """Order all later work on those streams after all earlier work on them, with no host wait."""
    current = current_stream(device)
    others = [stream for stream in used if stream != current]
    for other in others:
        current.wait_stream(other)
    for other in others:
        other.wait_stream(current)


def enqueue(side: torch.Stream, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    # Not `with side:`, which keeps the previous stream on an object that threads share.
    previous = current_stream(side.device)
    # `set_stream` also switches the current device.
    with torch.accelerator.device_index(side.device_index):
        try:
            torch.accelerator.set_stream(side)
            for target, source in zip(targets, sources):
                target.copy_(source, non_blocking=True)
        finally:
            torch.accelerator.set_stream(previous)


class Transfer:
    """Copies under way between the host and device memory allocated on the current stream."""

    def __init__(
        self, device: torch.device, targets: Sequence[Tensor], sources: Sequence[Tensor]
    ) -> None:
        self._in_use: list[Tensor] = []
        self._device = device
        self._origin = current_stream(device)
        side = side_stream(device)
        # Wait first: a source may be unwritten yet, and the allocator may have handed out a
        # target's block with work on it still queued.
        side.wait_stream(self._origin)
        try:
            enqueue(side, targets, sources)
        finally:
            # Even if interrupted: some of the copies are queued.
            self._done = side.record_event()
            self._in_use = [*targets, *sources]

    def began_on_current_stream(self) -> bool:
        """If not, the allocator would reuse the memory with no regard for this stream's work."""
        return current_stream(self._device) == self._origin

    def finish(self) -> None:
        """Order later compute after the copies. Does not block, and also happens when dropped."""
        if self._in_use:
            # Compute must neither read a target nor be handed the memory again before the copies
            # end. `record_stream` would stop only the second, and would let memory pile up while
            # the host runs ahead.
            self._origin.wait_event(self._done)
            self._in_use = []

    __del__ = finish

    def block_host(self) -> None:
        # Until the event, a host target holds whatever was there before.
        self._done.synchronize()


def copy_to_host(tensor: Tensor) -> tuple[Tensor, torch.Stream]:
    """Starts to copy a small dense tensor on the compute stream. Synchronise that to read it."""
    if not serves(tensor.device):
        return tensor.cpu(), current_stream(tensor.device)
    # Into pageable memory, the copy would block the host.
    copy = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu", pin_memory=True
    )
    return copy.copy_(tensor, non_blocking=True), current_stream(tensor.device)
