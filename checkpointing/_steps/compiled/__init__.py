"""Steady steps as kernels from Inductor.

Each loop rehearses one step and its backward (`program`). That listing is the key to a cache of
graphs (`graphs`, `kernels`), so whatever Python decided is never stale. `runner` calls them.
"""

from .runner import Compiled

__all__ = ["Compiled"]
