"""Saves and restores the things that a body can change as a side effect."""

import contextlib
import copy
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .._tensors import SMALL, is_freed, nbytes
from .._torch.objects import module_tables, set_version, version
from .._tree import SCALARS, flatten


class Saver(Protocol):
    """Takes snapshots of one thing outside the state, such as a generator or a buffer."""

    @property
    def nbytes(self) -> int:
        """What one more `save` is expected to hold."""

    def save(self, live: bool = False) -> Any:
        """A snapshot of the present.

        A `live` snapshot is of the caller's own state, and is loaded again as soon as a replay
        ends. It is complete, since it is not kept for long.
        """

    def load(self, saved: Any) -> None: ...


@contextlib.contextmanager
def fork(savers: Iterable[Saver]) -> Iterator[None]:
    """On exit, restores everything that `savers` cover to what it was on entry."""
    snapshots = [(saver, saver.save(live=True)) for saver in savers]
    try:
        yield
    finally:
        for saver, snapshot in snapshots:
            saver.load(snapshot)


class _Value(NamedTuple):
    version: int
    copy: Tensor | None
    grad: Tensor | None = None


class TensorSaver:
    """Saves a tensor that the body may update in place. It holds the tensor weakly.

    With `copied`, snapshots hold the values, so a replay finds what the forward pass found.
    Without it, only live snapshots do, which keeps a replay from leaving the tensor changed.
    `silent` says that updates may bypass the version counter, as batch norm's do.
    """

    def __init__(self, tensor: Tensor, *, copied: bool, silent: bool = False) -> None:
        self._tensor = weakref.ref(tensor)
        self._copied, self._silent = copied and not is_freed(tensor), silent
        self._size = nbytes([tensor])
        self._last = _Value(version(tensor), tensor.detach().clone() if self._copied else None)
        self._first = self._last.version
        self._grad = _grad_mark(tensor)
        self._written = self._accumulates = False

    @property
    def nbytes(self) -> int:
        return self._size * (self._copied and (self._silent or self._written))

    def _readable(self) -> Tensor | None:
        tensor = self._tensor()
        return None if tensor is None or is_freed(tensor) else tensor

    def settle(self, *, insist: bool) -> bool:
        """Learns whether the first steps wrote to the tensor. Returns whether a copy is kept."""
        if (tensor := self._readable()) is None or self.notice() or not self._copied:
            return True
        if self._size > SMALL and not (insist or self._silent):
            self._copied, self._last = False, _Value(self._last.version, None)
        elif not self._silent and self._last.copy is not None:
            # Reading an accelerator would stall it.
            self._silent = not tensor.is_cpu or not torch.equal(tensor, self._last.copy)
        return self._copied

    def notice(self) -> bool:
        """Whether the forward pass has written to the tensor so far."""
        if (tensor := self._tensor()) is not None:
            self._written |= version(tensor) != self._first
            self._accumulates |= _grad_mark(tensor) != self._grad
        return self._written

    @property
    def idle(self) -> bool:
        return not (self._copied or self._written or self._accumulates)

    def save(self, live: bool = False) -> _Value:
        if (tensor := self._readable()) is None:
            return self._last
        now = version(tensor)
        if not self._copied:
            value = _Value(now, tensor.detach().clone() if live and self._written else None)
        elif self._silent or now != self._last.version:
            value = self._last = _Value(now, tensor.detach().clone())
        else:
            value = self._last
        return value._replace(grad=tensor.grad) if live and self._accumulates else value

    def load(self, saved: _Value) -> None:
        if (tensor := self._readable()) is None:
            return
        if self._accumulates:  # The body calls `backward`, and that must count only once.
            tensor.grad = saved.grad
        # Versions are rewound, so an equal one proves nothing about a tensor that is written to.
        changed = self._silent or self._written or version(tensor) != saved.version
        if saved.copy is not None and changed:
            if tensor.shape == saved.copy.shape:
                tensor.data.copy_(saved.copy)
            else:
                tensor.data = saved.copy.clone()
            # Restore the version too, so that autograd's check of saved tensors is unaffected.
            set_version(tensor, saved.version)
            self._last = _Value(saved.version, saved.copy)


def _grad_mark(tensor: Tensor) -> tuple[int, int] | None:
    grad = tensor.grad if tensor.is_leaf else None
    return None if grad is None else (id(grad), version(grad))


class _Bindings(NamedTuple):
    attributes: dict[str, Any]
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    names: tuple[str, ...] = ()  # The names of all attributes, also of those that were left out.


class ModuleSaver:
    """Saves which object each attribute, parameter and buffer of a module is bound to.

    That keeps a replay right after `eval()`, or after a `functional_call` has ended. It holds the
    module weakly.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        self._first = self.save(live=True)
        self._added: set[str] = set()
        self.nbytes = 0

    def notice(self) -> None:
        """Learns which attributes the forward pass has made, for a replay to make them again."""
        if (module := self._module()) is not None:
            self._added = vars(module).keys() - self._first.names

    def save(self, live: bool = False) -> _Bindings:
        if (module := self._module()) is None:
            return _Bindings({}, {}, {})
        parameters, buffers, _ = module_tables(module)
        if live:
            return _Bindings(
                dict(vars(module)), dict(parameters), dict(buffers), tuple(vars(module))
            )
        return _Bindings(
            self._lasting(vars(module), self._first.attributes),
            dict(parameters),
            self._lasting(buffers, self._first.buffers),
            tuple(vars(module)),
        )

    def _lasting(self, table: dict[str, Any], first: dict[str, Any]) -> dict[str, Any]:
        """Leaves out the objects that a step has assigned, which may hold its whole graph."""
        kept = {}
        for name, value in table.items():
            if value is first.get(name) or type(value) in SCALARS:
                kept[name] = value
            elif isinstance(value, Tensor) and not value.requires_grad:
                kept[name] = value
                self.nbytes = max(self.nbytes, nbytes([value]))
        return kept

    def load(self, saved: _Bindings) -> None:
        if (module := self._module()) is not None:
            parameters, buffers, _ = module_tables(module)
            for name in self._added:
                if name not in saved.names:
                    vars(module).pop(name, None)
            vars(module).update(saved.attributes)
            parameters.update(saved.parameters)
            buffers.update(saved.buffers)


class StateDictSaver:
    """Saves anything that has `state_dict` and `load_state_dict`."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self.nbytes = 0

    def save(self, live: bool = False) -> Any:
        saved = copy.deepcopy(self._owner.state_dict())
        self.nbytes = nbytes(flatten(saved).tensors)
        return saved

    def load(self, saved: Any) -> None:
        # A copy, since the owner may adopt what it is given and then update it.
        self._owner.load_state_dict(copy.deepcopy(saved))
