"""Makes a saver for each generator, module and tensor that a body can reach."""

import collections
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._tensors import SMALL, byte_span, dense_span, is_plain
from .._torch.functorch import is_wrapped
from .._torch.objects import is_uninitialised, module_tables, storage_address
from .._tree import is_stateful
from .._tree.installed import ProgramObjects
from .._tree.named import NamedObjects
from .._tree.objects import is_library, parts
from .bindings import Variables
from .contexts import Contexts
from .generators import GeneratorSaver, default_generators, generator_saver
from .modules import ModuleSaver
from .packages import package_savers
from .savers import ContentsSaver, Saver, StateDictSaver
from .tensors import TensorSaver

_STATELESS = frozenset({types.MethodType, types.ModuleType, type, tuple, list, dict})


class Registry:
    """The savers of one loop, each made when its object is first met.

    Modules and tensors are held weakly, since a step may have made them.
    """

    def __init__(self, takes: Callable[[nn.Module], bool] = lambda _: False) -> None:
        """`takes` is offered each module, and returns True if it saves that one itself."""
        self.generators: list[GeneratorSaver] = default_generators()
        self._takes = takes
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.variables = Variables()
        # Whether the code may assign a `.grad` or add to it. If not, a change is another thread's.
        self.changes_gradients = False
        # By the id of each object: a weak reference to it or the object itself, and its saver.
        self._met: dict[int, tuple[Any, Saver]] = {}
        self._dead: list[tuple[int, Saver]] = []
        self._on_storages: dict[int | None, set[int]] = {}  # Tensors' ids, by storage address.
        self._first_hook_id = RemovableHandle.next_id

    def scan(
        self, roots: Sequence[Any], called: nn.Module | None, *, is_later: bool
    ) -> list[Saver]:
        """The savers of all that `roots`, or a call of `called`, can reach."""
        found = ProgramObjects(roots, called)
        # A function that a later step meets may be a step's own, whose cells may hold a graph.
        variables = [v for v in found.variables if not is_later or isinstance(v.home, dict)]
        self.variables.add(variables, found.assigned, found.of_packages)
        self.changes_gradients |= "grad" in found.names or "zero_grad" in found.names
        savers: list[Saver] = []
        others: list[Any] = []
        for item in found.items:
            if isinstance(item, Tensor):
                savers += self._tensor(item)
            elif isinstance(item, nn.Module):
                if not self._takes(item):
                    savers += self._module(item, None if found.everything else found.names)
                savers += self._weights_of(item)
            elif type(item) not in _STATELESS:
                others.append(item)
                if type(item) is not types.FunctionType and is_stateful(item):
                    savers += self._other(item, insist=False)
        savers = savers if is_later else package_savers(others) + savers
        # NumPy writes without an operator, so a tensor on a named array's memory is copied now.
        if savers and (pointers := _writable_arrays(others)):
            for saver in savers:
                if isinstance(saver, TensorSaver) and saver.has_any_of(pointers):
                    saver.keep_copy()
        return savers

    def preserve(self, item: Any) -> list[Saver]:
        """The savers of all of `item`, whatever its size."""
        savers: list[Saver] = []
        if isinstance(item, Tensor):
            savers += [saver.keep_copy() for saver in self._tensor(item)]
        elif isinstance(item, nn.Module):
            for module in item.modules():
                savers += self._module(module, None) + self._weights_of(module)
                if type(module).get_extra_state is not nn.Module.get_extra_state:
                    savers.append(StateDictSaver(_ExtraState(module)))
            for tensor in (*item.parameters(), *item.buffers()):
                savers += self.preserve(tensor)
        else:
            savers += self._other(item, insist=True)
        return savers

    def note_backward(self, *_: Any) -> None:
        self.changes_gradients = True

    def finish(self) -> None:
        """The forward pass is over, and the savers are about to be told."""
        self.variables.finish()
        for _, saver in self._met.values() if self.changes_gradients else ():
            if isinstance(saver, TensorSaver):
                saver.check_gradient()

    def knows(self, item: Any) -> bool:
        return self._known(item) is not None

    def names_storage_of(self, tensor: Tensor) -> bool:
        return storage_address(tensor) in self._on_storages

    def modules(self) -> list[ModuleSaver]:
        return [saver for _, saver in self._met.values() if isinstance(saver, ModuleSaver)]

    def copies_before_write(self, target: Tensor) -> bool:
        """Whether the saver of a small named tensor looks after all that is about to be written.

        Such a saver is loaded without waiting for an operator, so it also serves other readers.
        """
        keys = self._on_storages.get(address := storage_address(target), ())
        if len(keys) == 1 and (saver := self._known(target)) is not None and saver.is_copied:
            return True
        written, is_copied = byte_span(target), False
        for key in keys:
            tensor = self.tensors.get(key)
            if tensor is None or storage_address(tensor) != address or not self.knows(tensor):
                continue
            saver, span = self._known(tensor), dense_span(tensor)
            saver.expect_writes()
            if span is not None and span.start <= written.start and written.stop <= span.stop:
                is_copied |= (saver.keep_copy() if saver.size <= SMALL else saver).is_copied
        return is_copied

    def take_dead(self) -> list[tuple[int, Saver]]:
        """Forgets and returns the savers whose objects are gone, each with that object's id."""
        savers = []
        while self._dead:
            key, saver = self._dead.pop()
            savers.append((key, saver))
            if key in self._met and self._met[key][1] is saver:
                del self._met[key]
        if savers and len(self._on_storages) > 2 * len(self._met):
            self._on_storages = {
                address: alive
                for address, keys in self._on_storages.items()
                if (alive := keys & self._met.keys())
            }
        return savers

    def _known(self, item: Any) -> Any:
        held, saver = self._met.get(id(item), (None, None))
        return saver if (held() if type(held) is weakref.ref else held) is item else None

    def _hold_weakly(self, item: Any, saver: Saver) -> None:
        entry, dead = (id(item), saver), self._dead
        self._met[id(item)] = weakref.ref(item, lambda _: dead.append(entry)), saver

    def _module(self, module: nn.Module, names: set[str] | None) -> list[Saver]:
        if is_uninitialised(module):  # It is met again when it has made its weights.
            return []
        if (saver := self._known(module)) is None:
            self._hold_weakly(module, saver := ModuleSaver(module, self._first_hook_id))
        saver.follow(names)
        return [saver]

    def _weights_of(self, module: nn.Module) -> list[Saver]:
        parameters, buffers, _ = module_tables(module)
        if not (parameters or buffers) or is_uninitialised(module):
            return []
        tensors = (*parameters.values(), *buffers.values())
        return [saver for tensor in tensors for saver in self._tensor(tensor)]

    def _tensor(self, tensor: Tensor | None) -> list[TensorSaver]:
        """The saver of `tensor`, if it is of a kind that can have one."""
        if tensor is None:
            return []
        if (saver := self._known(tensor)) is not None:
            return [saver]
        # A tensor that a `torch.func` transform has wrapped ends with that transform.
        if is_wrapped(tensor) or nn.parameter.is_lazy(tensor):
            return []
        self.tensors[id(tensor)] = tensor
        if not is_plain(tensor) or not tensor.is_leaf or tensor.is_meta or tensor.is_inference():
            return []
        self._hold_weakly(tensor, saver := TensorSaver(tensor))
        self._on_storages.setdefault(storage_address(tensor), set()).add(id(tensor))
        # The caller may change a constant before backward, and a small one costs little to keep.
        is_weight = tensor.requires_grad or isinstance(tensor, nn.Parameter)
        return [
            saver.keep_copy() if tensor.is_cpu and saver.size <= SMALL and not is_weight else saver
        ]

    def _other(self, item: Any, *, insist: bool) -> list[Saver]:
        if (saver := self._known(item)) is None:
            if (saver := generator_saver(item)) is not None:
                self.generators.append(saver)
            elif insist:
                saver = StateDictSaver(item)
            else:
                return []
            self._met[id(item)] = item, saver
        return [saver]


def _writable_arrays(items: Iterable[Any]) -> list[int]:
    """Where the memory begins of each NumPy array among `items` that can be written to."""
    kind = getattr(sys.modules.get("numpy"), "ndarray", ())
    return [a.ctypes.data for a in items if issubclass(type(a), kind) and a.flags.writeable]


def collectors_of(contexts: Contexts, registry: Registry) -> list[Saver]:
    """Savers that take out again what some hooks collect when a replay calls them.

    Those are the hooks that have been removed since, or that collect for a backward hook.
    """
    hooks, modules = contexts.collecting_hooks(), []
    for saver in registry.modules():
        collects = saver.had_hooks and (saver.hooks_have_changed() or saver.has_backward_hooks())
        if collects and (module := saver.module()) is not None:
            hooks += saver.forward_hooks()
            modules.append(module)
    return _contents_savers(hooks, modules) if hooks else []


def _contents_savers(hooks: list[Any], modules: list[nn.Module]) -> list[Saver]:
    """Savers for all that `hooks` can collect in, such as a list on their module."""
    found = NamedObjects([*hooks, *modules], limit=sys.maxsize)
    cells = [v.home for v in found.variables if v.name in found.assigned]
    containers = [cell for cell in cells if not isinstance(cell, dict) and parts(cell)]
    for item in found.items:
        if isinstance(item, (list, dict, set, collections.deque)):
            containers.append(item)
        elif isinstance(item, nn.Module):
            containers += [vars(p) for p in module_tables(item)[0].values() if p is not None]
        elif hasattr(item, "__dict__") and not is_library(type(item).__module__):
            containers += [] if isinstance(item, type) else [vars(item)]
    return list(map(ContentsSaver, containers))


class _ExtraState:
    def __init__(self, module: nn.Module) -> None:
        self.state_dict, self.load_state_dict = module.get_extra_state, module.set_extra_state
