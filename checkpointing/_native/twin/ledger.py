"""Counts the bytes of the storages that a region has made, for as long as they live."""

import weakref
from collections import Counter

from torch import UntypedStorage

SMALL_SITE, COPY_SITE = 0, 1  # The policy numbers the other sites.


class Ledger:
    def __init__(self) -> None:
        self.bytes = 0
        self.by_site: Counter[int] = Counter()  # This also has the bytes that are resident.
        # By the id of each storage: a weak reference to it, its bytes and its site.
        self._entries: dict[int, tuple[object, int, int]] = {}
        self._is_on_accelerator = False  # Once it is, the CPU's memory is not counted.

    def add(self, storage: UntypedStorage, site: int) -> None:
        """A storage that is here already keeps its site."""
        site, is_on_host = self.remove(storage, site), storage.device.type == "cpu"
        if is_on_host and self._is_on_accelerator:
            return
        self._is_on_accelerator, key, ledger = not is_on_host, id(storage), weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := ledger()) is not None:
                alive._forget(key)

        self._entries[key] = weakref.ref(storage, forget), storage.nbytes(), site
        self.bytes += storage.nbytes()
        self.by_site[site] += storage.nbytes()

    def remove(self, storage: UntypedStorage, otherwise: int) -> int:
        """Returns the storage's site, or `otherwise` if it was not in the ledger."""
        return self._forget(id(storage)) if id(storage) in self._entries else otherwise

    def _forget(self, key: int) -> int:
        _, nbytes, site = self._entries.pop(key)
        self.bytes -= nbytes
        self.by_site[site] -= nbytes
        return site
