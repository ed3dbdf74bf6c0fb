"""Finds the results that are views, and ties them to their bases again.

An output of the loop's node is no view to autograd, so it would miss a later in-place update of its
base, and its base one of its own. Such a result is instead made from its base after the loop.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from ..._tensors import extent, is_plain, may_repeat_elements, overlap
from ..._torch.graph import Edge, Node, edge_of, function_of, is_leaf_node
from ..._torch.hook_tables import hooks_so_far
from ..._torch.objects import base_of, is_view, tensor_hooks
from ..segment import Segment


class Tie(NamedTuple):
    """Some results, by their indices, and what to make them from."""

    views: list[int]
    # A tensor from outside, or the index of a result. If it is None, the base is no result. The
    # views are then outputs of the node, and the base is put together from them.
    base: Tensor | int | None


class _Base:
    """What some state tensors are views of. `tensor` is None if a step has computed it."""

    def __init__(self, tensor: Tensor | None = None) -> None:
        self.tensor = tensor


class _Member(NamedTuple):
    base: _Base
    is_view: bool  # Otherwise it is the base itself.


class Views:
    """Follows the views in the state from one segment to the next.

    It leaves out one whose gradient passes a hook or a custom Function on its way to the base.
    `initial` are the tensors of the first state that enter as aliases, by their indices.
    """

    def __init__(self, initial: Mapping[int, Tensor], captured: Mapping[Edge, Tensor]) -> None:
        self.written: list[Tensor] = []  # The outside tensors that were updated through a view.
        self._captured = captured
        self._members = {index: _Member(_Base(t), False) for index, t in initial.items()}
        self._entered: dict[Edge, tuple[Tensor, _Member]] = {}
        self._hooks = 0

    def enter(self, segment: Segment) -> None:
        self._hooks, tensors = hooks_so_far(), segment.state.tensors
        self._entered = {
            segment.entries[index][:2]: (tensors[index], member)
            for index, member in self._members.items()
        }

    def exit(self, segment: Segment, direct: Collection[int]) -> None:
        entered, self._entered, self._members = self._entered, {}, {}
        tensors = segment.state.tensors
        if not (entered or any(map(is_view, tensors))):
            return
        known: dict[Edge, _Member] = {}
        for edge, (alias, member) in entered.items():
            if edge_of(alias) != edge:
                if member.is_view and member.base.tensor is not None:
                    self.written.append(member.base.tensor)
            elif not (member.is_view and _is_hooked(alias)):
                known[edge] = member
        computed = {
            index: tensor
            for index, tensor in enumerate(tensors)
            if tensor.requires_grad and index not in direct and is_plain(tensor)
        }
        for index, tensor in computed.items():
            if is_view(tensor) and (base := self._base_of(tensor, segment, known)) is not None:
                self._members[index] = _Member(base, True)
        for index, tensor in computed.items():
            if not is_view(tensor) and (found := known.get(edge_of(tensor))) is not None:
                self._members[index] = found

    def ties(self, tensors: list[Tensor], stale: Collection[int]) -> list[Tie]:
        """`stale` are the ids of the outside tensors that have been updated in place."""
        groups: dict[_Base, list[int]] = {}
        for index, member in self._members.items():
            groups.setdefault(member.base, []).append(index)
        ties = []
        for base, indices in groups.items():
            views = [index for index in indices if self._members[index].is_view]
            if not views or id(base.tensor) in stale:
                continue
            place = next((index for index in indices if index not in views), None)
            whole = tensors[views[0] if place is None else place]
            whole = whole if base.tensor is None else base.tensor
            views = [index for index in views if _is_window_on(whole, tensors[index])]
            if base.tensor is not None or place is not None:
                ties.append(Tie(views, place if base.tensor is None else base.tensor))
            elif len(views) > 1 and overlap(windows := [tensors[index] for index in views]):
                ties += [] if any(map(may_repeat_elements, windows)) else [Tie(views, None)]
        return ties

    def _base_of(self, view: Tensor, segment: Segment, known: dict[Edge, _Member]) -> _Base | None:
        if _is_hooked(view) or not base_of(view).requires_grad:
            return None
        edge, end, length = edge_of(view), edge_of(base_of(view)), 0
        while edge != end and segment.ownership.owns(edge[0]):
            # A tensor in the middle of the chain is gone, so its hooks cannot be looked up.
            if not _only_views(edge[0]) or (length and hooks_so_far() != self._hooks):
                return None
            edge, length = edge[0].next_functions[0], length + 1
        if edge not in known:
            if segment.ownership.owns(edge[0]):
                known[edge] = _Member(_Base(), False)
            elif is_leaf_node(edge[0]):
                known[edge] = _Member(_Base(edge[0].variable), False)
            elif edge in self._captured:
                known[edge] = _Member(_Base(self._captured[edge]), False)
            else:
                return None
        return known[edge].base


def tie(results: list[Tensor], ties: Iterable[Tie]) -> None:
    """Replaces the views among `results`."""
    for indices, base in ties:
        views = [results[index] for index in indices]
        if not isinstance(base, Tensor):
            base = _Join.apply(*views) if base is None else results[base]
        for index, view in zip(indices, views):
            results[index] = base.as_strided(view.shape, view.stride(), view.storage_offset())


class _Join(Function):
    """The memory under some views of one base. Each element's gradient goes to one that has it."""

    @staticmethod
    def forward(ctx: Any, *views: Tensor) -> Tensor:
        ctx.windows = [(view.shape, view.stride(), view.storage_offset()) for view in views]
        size = max(offset + extent(shape, strides) for shape, strides, offset in ctx.windows)
        return views[0].as_strided((size,), (1,), 0).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        shares, whole = [], grads[0]
        is_taken = torch.zeros(whole.shape, dtype=torch.bool, device=whole.device)
        for window in ctx.windows:
            shares.append(whole.masked_fill(is_taken.clone(), 0).as_strided(*window))
            is_taken.as_strided(*window).fill_(True)
        return tuple(shares)


def _is_hooked(tensor: Tensor) -> bool:
    return bool(tensor_hooks(tensor)) or tensor.retains_grad


def _only_views(node: Node) -> bool:
    return function_of(node) is None and len(node.next_functions) == 1


def _is_window_on(base: Tensor, view: Tensor) -> bool:
    """Whether `as_strided` can make `view` from `base`."""
    return (
        is_plain(base)
        and base.untyped_storage() is view.untyped_storage()
        and (base.dtype, base.is_conj(), base.is_neg())
        == (view.dtype, view.is_conj(), view.is_neg())
        and not may_repeat_elements(base)
    )
