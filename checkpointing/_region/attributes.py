"""Drops what a custom Function keeps on its `ctx`, which passes through no pack hook."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._operators import tensors_among
from .._torch.graph import Node, function_of


def node_of_call(function: type, result: Any) -> Node | None:
    """The node that a call of that Function has made, if one of its results needs one."""
    nodes = (tensor.grad_fn for tensor in tensors_among([result]))
    return next((node for node in nodes if function_of(node) is function), None)


def tensor_attributes(node: Node) -> dict[str, Tensor]:
    return {name: item for name, item in vars(node).items() if type(item) is Tensor}


def lend(node: Node, getters: dict[str, Callable[[], Any]]) -> None:
    """From now on the node has those attributes only while its backward runs."""
    for name in getters:
        delattr(node, name)
    reference = weakref.ref(node)  # The node holds its hooks.
    node.register_prehook(functools.partial(_put_back, reference, getters))
    node.register_hook(functools.partial(_take_away, reference, list(getters)))


def _put_back(node: weakref.ref[Node], getters: dict[str, Callable[[], Any]], _: Any) -> None:
    vars(node()).update({name: get() for name, get in getters.items()})


def _take_away(node: weakref.ref[Node], names: Sequence[str], *_: Any) -> None:
    for name in names:
        vars(node()).pop(name, None)
