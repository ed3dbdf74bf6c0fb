"""Makes a saver for each generator, module and tensor that a body can reach."""

import collections
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._tensors import SMALL, is_plain
from .._torch.functorch import is_wrapped
from .._torch.objects import is_uninitialised, module_tables
from .._tree import is_stateful
from .._tree.named import Surroundings
from .._tree.objects import is_library, parts
from .generators import GeneratorSaver, default_generators, generator_saver
from .modules import ModuleSaver, Variables
from .savers import ContentsSaver, Saver, StateDictSaver
from .tensors import TensorSaver

# A large tensor is copied in advance if the code that names it may write to tensors at all. These
# copies take at most this many bytes, and those that prove needless end with the forward pass.
_SPARE_BYTES = 1 << 25

_STATISTICS = frozenset({"running_mean", "batch_norm", "instance_norm", "fake_quant_enabled"})


class Inventory:
    """The savers of one loop, each made when its object is first met.

    Modules and tensors are held weakly, since a step may have made them.
    """

    def __init__(self, budget: int | None = None) -> None:
        self.generators: list[GeneratorSaver] = default_generators()
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.variables = Variables()
        self.insisted: set[Saver] = set()  # The savers of what the caller has asked to preserve.
        # By the id of each object: a weak reference to it or the object itself, and its saver.
        self._met: dict[int, tuple[Any, Saver]] = {}
        self._dead: list[tuple[int, Saver]] = []
        self._first_hook_id = RemovableHandle.next_id
        self._spare = _SPARE_BYTES if budget is None else min(_SPARE_BYTES, budget // 16)
        # A buffer that a step updates is held twice, so a budget has no room for larger ones.
        self._room_for_buffers = sys.maxsize if budget is None else budget // 2

    def scan(self, roots: Iterable[Any], called: nn.Module | None, *, late: bool) -> list[Saver]:
        """The savers of all that `roots`, or a call of `called`, can reach."""
        found = Surroundings(roots, called)
        # A function that is met late may have been made by a step, and its cells may hold a graph.
        variables = [v for v in found.variables if not late or isinstance(v.home, dict)]
        self.variables.add(variables, found.assigned)
        savers: list[Saver] = []
        for item in found.items:
            if isinstance(item, Tensor):
                savers += self._named_tensor(item, found)
            elif isinstance(item, nn.Module):
                savers += self._module(
                    item, None if found.everything else found.names, may_write=found.may_write
                )
            elif is_stateful(item):
                savers += self._other(item, insist=False)
        return savers

    def preserve(self, item: Any) -> list[Saver]:
        """The savers of all of `item`, whatever its size."""
        savers: list[Saver] = []
        if isinstance(item, Tensor):
            savers += [saver.keep_copy(silent=True, lasting=True) for saver in self._tensor(item)]
        elif isinstance(item, nn.Module):
            for module in item.modules():
                savers += self._module(module, None)
                if type(module).get_extra_state is not nn.Module.get_extra_state:
                    savers.append(StateDictSaver(_ExtraState(module)))
            for tensor in (*item.parameters(), *item.buffers()):
                savers += self.preserve(tensor)
        else:
            savers += self._other(item, insist=True)
        self.insisted.update(savers)
        return savers

    def knows(self, item: Any) -> bool:
        return self._known(item) is not None

    def take_dead(self) -> list[tuple[int, Saver]]:
        """Forgets and returns the savers whose objects are gone, each with that object's id."""
        savers = []
        while self._dead:
            key, saver = self._dead.pop()
            savers.append((key, saver))
            if key in self._met and self._met[key][1] is saver:
                del self._met[key]
        return savers

    def _known(self, item: Any) -> Any:
        held, saver = self._met.get(id(item), (None, None))
        return saver if (held() if type(held) is weakref.ref else held) is item else None

    def _hold_weakly(self, item: Any, saver: Saver) -> None:
        entry, dead = (id(item), saver), self._dead
        self._met[id(item)] = weakref.ref(item, lambda _: dead.append(entry)), saver

    def _module(
        self, module: nn.Module, names: set[str] | None, *, may_write: bool = True
    ) -> list[Saver]:
        if is_uninitialised(module):  # It is met again when it has made its weights.
            return []
        if (saver := self._known(module)) is None:
            self._hold_weakly(module, saver := ModuleSaver(module, self._first_hook_id))
        saver.follow(names)
        savers: list[Saver] = [saver]
        parameters, buffers, _ = module_tables(module)
        for parameter in parameters.values():
            savers += self._tensor(parameter)
        # Batch norm updates its statistics without raising their version.
        has_statistics = module.training and (
            names is None or not _STATISTICS.isdisjoint({*names, *buffers})
        )
        for buffer in buffers.values():
            for of_buffer in self._tensor(buffer):
                statistics = has_statistics and (buffer.nbytes <= SMALL or buffer.dim() == 1)
                # On an accelerator each copy is a kernel, so a constant gets none.
                if buffer.is_cpu or statistics or may_write:
                    self._copy_buffer(of_buffer, statistics=statistics)
                savers.append(of_buffer)
        return savers

    def _copy_buffer(self, saver: TensorSaver, *, statistics: bool) -> None:
        if saver.size <= SMALL or statistics or saver.copied:
            saver.keep_copy(silent=statistics)
        elif saver.size <= self._room_for_buffers:
            self._room_for_buffers -= saver.size
            saver.keep_copy(silent=False)
        else:
            saver.keep_checksum()

    def _named_tensor(self, tensor: Tensor, found: Surroundings) -> list[TensorSaver]:
        savers, silent = self._tensor(tensor), found.may_write_silently
        is_weight = tensor.requires_grad or isinstance(tensor, nn.Parameter)
        for saver in savers:
            if saver.size <= SMALL and not is_weight and (tensor.is_cpu or found.may_write):
                saver.keep_copy(silent=silent)
            elif saver.lasting or not (silent if tensor.requires_grad else found.may_write):
                continue
            elif saver.size <= self._spare:
                self._spare -= saver.size
                saver.keep_copy(silent=silent, lasting=True)
            elif silent:
                saver.keep_checksum()
        return savers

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
        return [saver]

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


def contents_savers(hooks: list[Any], modules: list[nn.Module]) -> list[Saver]:
    """Savers for all that `hooks` can collect in, such as a list on their module."""
    found = Surroundings([*hooks, *modules], limit=sys.maxsize)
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
