"""Brings sketches from an accelerator to the host, with no wait until they are compared."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._storage import streams


class Readback(NamedTuple):
    """Numbers on their way to the host. Synchronise `streams` before calling `read`."""

    read: Callable[[], Tensor]
    streams: frozenset[torch.Stream]


Sketch = Tensor | Readback


def read_back(tensor: Tensor) -> Sketch:
    """Starts to copy a small tensor from an accelerator. Any other tensor is returned as it is."""
    if not is_on_accelerator(tensor):
        return tensor
    copy, stream = streams.copy_to_host(tensor)
    return Readback(lambda: copy, frozenset([stream]))


def derived(function: Callable[..., Tensor], *sketches: Sketch) -> Sketch:
    """`function` of `sketches`, computed on the host when they have arrived, and then only once."""
    waits = [sketch.streams for sketch in sketches if isinstance(sketch, Readback)]
    if not waits:
        return function(*sketches)
    return Readback(
        functools.cache(lambda: function(*map(value_of, sketches))), frozenset().union(*waits)
    )


def value_of(sketch: Sketch) -> Tensor:
    return sketch.read() if isinstance(sketch, Readback) else sketch


def is_on_accelerator(tensor: Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)
