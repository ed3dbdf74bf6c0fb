"""Where a stored state waits: on its device, in host memory, or in files.

An accelerator's state is cloned, and then copied on a side stream into a reused pinned buffer, with
one copy in flight each way. Sparse and subclassed tensors stay on their device.
"""

import os

from .device import DeviceTier
from .disk import DiskTier
from .host import HostTier
from .interface import Held, Tier
from .layout import duplicate, stored_bytes

__all__ = ["Held", "Tier", "duplicate", "open_tier", "stored_bytes"]


def open_tier(offload: str | os.PathLike[str] | None) -> Tier:
    """Return one loop's tier. It makes no thread, stream or folder until it needs one."""
    if offload is None:
        return DeviceTier()
    if isinstance(offload, os.PathLike):
        # Absolute, because the working directory may change before backward.
        return DiskTier(os.path.abspath(os.path.expanduser(offload)))
    if offload == "cpu":
        return HostTier()
    if offload == "disk":
        return DiskTier(None)
    error = ValueError if isinstance(offload, str) else TypeError
    raise error(
        f"offload must be None, 'cpu', 'disk' or a folder as a pathlib.Path, not {offload!r}."
    )
