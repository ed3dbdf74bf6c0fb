"""The kinds of autograd node that can be told only by their names.

A renamed node would be missed in silence, so `tests/torch/test_names.py` makes one of each.
"""

from .graph import Node, cast_node_type

# Whether PyTorch makes one of these depends on an input's memory layout, or on autocast's cache.
_LAYOUT_NODES = frozenset(
    f"{name}Backward0"
    for name in (
        *("Alias", "AsStrided", "Clone", "Conj", "NegView", "ReshapeAlias"),
        *("ToCopy", "UnsafeView", "View"),
    )
)

# TorchScript and `torch.compile` may run a call eagerly at one time, and as such a node at another.
_COMPILED_NODES = ("CompiledFunctionBackward", "DifferentiableGraphBackward")


def name_of(node: Node) -> str:
    return node.name().rpartition("::")[2]


def only_changes_layout(name: str) -> bool:
    return name in _LAYOUT_NODES


def is_compiled(name: str) -> bool:
    return name.endswith(_COMPILED_NODES)


def updates_a_view(name: str) -> bool:
    return name == "CopySlices"


def is_convolution(name: str) -> bool:
    return "Convolution" in name


def is_transpose(name: str) -> bool:
    return name == "TBackward0"


def is_cast(name: str) -> bool:
    return name == cast_node_type().__name__


def is_copy(name: str) -> bool:
    return name == "CopyBackwards"


def is_reentrant_checkpoint(node_type: type) -> bool:
    """Whether it is the node of a reentrant checkpoint: PyTorch's, or a library's copy of it."""
    return node_type.__name__ == "CheckpointFunctionBackward"
