"""What the maker of a custom operator has declared, and the operator that stands for any call."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def has_fake_kernel(op: Any) -> bool:
    """Whether its maker has written one. PyTorch makes up its own for some, which says nothing."""
    library: Any = torch._library
    if (definition := library.custom_ops._maybe_get_opdef(op)) is not None:
        return definition._abstract_fn is not None
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Meta")


def declares_effects(op: Any) -> bool:
    library: Any = torch._library
    marked = sys.modules["torch.fx.node"]._side_effectful_functions
    effect = library.simple_registry.singleton.find(op.name()).effect.effect
    return effect is not None or op in marked or op.overloadpacket in marked


@functools.cache
def calling_operator(kernel: Callable[..., list[Tensor]]) -> tuple[Any, torch.library.Library]:
    """Defines `checkpointing::call`, which lasts for as long as the library that is returned."""
    library = torch.library.Library("checkpointing", "FRAGMENT")
    library.define("call(Tensor[] read, Tensor(a!)[] updated, int kind) -> Tensor[]")
    library.impl("call", kernel, "CompositeExplicitAutograd")
    return torch.ops.checkpointing.call.default, library


def below_autograd() -> contextlib.AbstractContextManager[None]:
    return torch._C._AutoDispatchBelowAutograd()
