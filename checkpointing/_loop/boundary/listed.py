"""With `stack=False` the caller gets the steps' own tensors, which stay tied to their bases."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from ..._tensors import is_plain, read_only, whole
from ..._torch.graph import Node, Ownership, edge_of, edges_of, function_of, is_node_of, node_number
from ..._torch.hook_tables import hooks_so_far, unwatched_retain_grad
from ..._torch.objects import base_of, is_view, version_alias
from ..._tree.traits import Traits, traits_of
from .entry import Entry


class _Slice(NamedTuple):
    """Where a `y` lay that was copied, so as to keep no more memory alive."""

    storage: weakref.ref[UntypedStorage]
    window: tuple[Sequence[int], Sequence[int], int]
    base: weakref.ref[Tensor] | None  # This is None if it requires grad.
    alias: Tensor  # It has the version counter.


class _Computed(NamedTuple):
    tensor: weakref.ref[Tensor]
    traits: Traits | None
    retains_grad: bool
    first: int  # The number under which these steps have first returned the same tensor.


class Listed:
    """Follows the tensors of the `y`s through one forward pass. They are keyed by their numbers."""

    def __init__(self) -> None:
        self.read: set[int] = set()  # Those from which the loop computes something else.
        # Those that are tensors from outside, or views of them. They need no node of the loop's.
        self._outside: dict[int, Tensor] = {}
        self._computed: dict[int, _Computed] = {}
        self._slices: dict[int, _Slice] = {}
        self._ownership, self._hooks = Ownership.from_now(), hooks_so_far()

    def note(self, ys: Sequence[Tensor], first: int, state: Iterable[Tensor]) -> None:
        """Some steps have returned `ys`, which are numbered from `first`, and `state`."""
        has_hooks, self._hooks = hooks_so_far() != self._hooks, hooks_so_far()
        edges = {number: edge_of(y) for number, y in enumerate(ys, first) if y.requires_grad}
        ends, firsts = set(edges_of(state)), dict[int, int]()
        for number, edge in edges.items():
            if self._is_outside(y := ys[number - first], has_hooks):
                # The object that is in the state will take the graph of the next segment.
                is_carried = edge in ends and self._ownership.owns(edge[0])
                self._outside[number] = y.view_as(y) if is_carried else y
            else:
                self._computed[number] = _Computed(
                    weakref.ref(y), traits_of(y), y.retains_grad, firsts.setdefault(id(y), number)
                )
        if owned := [node for node, _ in edges.values() if self._ownership.owns(node)]:
            later = self._ownership._replace(first=min(map(node_number, owned)))
            nodes = later.walk([*ends, *edges.values()])[0]
            met = {*ends, *(edge for node in nodes for edge in node.next_functions)}
            self.read.update(n for n, e in edges.items() if e in met or is_node_of(e[0], Entry))

    def copy(self, y: Tensor, number: int) -> Tensor:
        """A copy of a small slice, without its graph."""
        if y.is_conj() or y.is_neg():
            return y
        window = y.shape, y.stride(), int(y.storage_offset())
        base = None if y.requires_grad else weakref.ref(base_of(y))
        storage = weakref.ref(y.untyped_storage())
        self._slices[number] = _Slice(storage, window, base, version_alias(y))
        return y.detach().clone()

    def put_back(self, ys: list[Tensor]) -> None:
        """Replaces each copy whose memory has stayed alive, and so may yet be updated."""
        slices, self._slices = self._slices, {}
        for number, (reference, window, base, alias) in slices.items():
            tensor = None if base is None else base()
            if tensor is not None and tensor.dtype == ys[number].dtype:
                ys[number] = tensor.as_strided(*window)
            elif (storage := reference()) is not None:
                alias.data = whole(storage, ys[number].dtype).as_strided(*window)
                ys[number] = alias

    def unread_views(self) -> list[Node]:
        """The nodes of the steps that the caller gets, and whose gradient is all the caller's."""
        return [y.grad_fn for number, y in self._outside.items() if number not in self.read]

    def hand_back(
        self, ys: list[Tensor], state: list[Tensor], inputs: list[Tensor]
    ) -> dict[int, Tensor]:
        """Replaces the node's outputs among `ys` by the tensors that they stand for, if it can.

        Returns the others. One that shares memory with the node's `inputs` cannot be tied to them.
        """
        results, own = {id(tensor): tensor for tensor in state}, {}
        memory = {tensor.untyped_storage() for tensor in inputs if is_plain(tensor)}
        for number, (reference, traits, _, first) in self._computed.items():
            if id(reference()) in results or first != number:
                ys[number] = results.get(id(reference()), ys[first])
                continue
            if is_plain(ys[number]) and ys[number].untyped_storage() in memory:
                ys[number] = read_only(ys[number])
            if traits is not None:
                traits.give_to(ys[number])
            own[number] = ys[number]
        for number, y in self._outside.items():
            ys[number] = y
        return own

    def retain_grads(self, own: Mapping[int, Tensor]) -> None:
        """The body has asked that of the tensors for which those from `hand_back` stand."""
        with unwatched_retain_grad():
            for number, y in own.items():
                if self._computed[number].retains_grad:
                    y.retain_grad()

    def _is_outside(self, y: Tensor, has_hooks: bool) -> bool:
        node: Node = y.grad_fn
        if not self._ownership.owns(node):
            return True
        # A replay would call a hook with its own share of the gradient.
        if has_hooks or y.retains_grad or not is_view(y):
            return False
        while self._ownership.owns(node):
            if node is base_of(y).grad_fn or function_of(node) or len(node.next_functions) != 1:
                return False
            node = node.next_functions[0][0]
        return True
