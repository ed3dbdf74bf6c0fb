"""Gives a tensor another graph, and leaves it the same Python object."""

from collections.abc import Mapping

import torch
from torch import Tensor


def exchange(one: Tensor, other: Tensor) -> bool:
    """Swaps all that PyTorch knows of two tensors. Each keeps its identity, class and attributes.

    It does nothing and returns False if PyTorch holds one weakly, as it does for `retain_grad`.
    """
    try:
        torch._C._swap_tensor_impl(one, other)
    except RuntimeError:
        return False
    with torch._C.DisableTorchFunction():
        # The Python object holds the table of hooks, but it is the graph that calls them.
        if one._backward_hooks is not None or other._backward_hooks is not None:
            one._backward_hooks, other._backward_hooks = other._backward_hooks, one._backward_hooks
    return True


def become(tensors: list[Tensor], objects: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Has each of `objects` take the place and the graph of the tensor at its index, if it can.

    Returns the tensors that were replaced, which now have the graphs that `objects` had.
    """
    replaced = {}
    for index, known in objects.items():
        if known is not tensors[index] and exchange(known, tensors[index]):
            replaced[index], tensors[index] = tensors[index], known
    return replaced
