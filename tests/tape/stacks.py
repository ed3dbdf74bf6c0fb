"""A stack of like layers, run plainly and in a region, for tests that assert a saving."""

import contextlib
import ctypes
import warnings

import torch

from benchmarks.measure import tensor_peak_of
from checkpointing import rematerialize
from tests.oracle import assert_same, leaf, rotation

ROWS, WIDTH, LAYERS = 256, 64, 48


def kernel_store(target, values):
    """Writes through the pointer, as a kernel that Python launches does."""
    values = values.contiguous()
    ctypes.memmove(target.data_ptr(), values.data_ptr(), target.nbytes)


def extension_store(target, values):
    """The same, as an extension in C++ does it, without calling a method of the tensor."""
    pointer, values = torch._C.TensorBase.data_ptr, values.contiguous()
    ctypes.memmove(pointer(target), pointer(values), target.nbytes)


def run_stack(layer, region, *, layers=LAYERS, wrap=lambda h: h, unwrap=lambda h: h):
    """`layer(h, weight)` gives the next `h`. Returns the outcome, the peak and the report."""
    torch.manual_seed(0)
    weight, start, found = rotation(WIDTH), leaf(ROWS, WIDTH), {}

    def step():
        with region as found["report"]:
            h = wrap(1 * start)
            for _ in range(layers):
                h = layer(h, weight)
            loss = unwrap(h).square().mean()
        found["values"] = loss.detach(), torch.autograd.grad(loss, [weight, start]), torch.rand(2)

    peak = tensor_peak_of(step, "cpu")
    return found["values"], peak, found["report"]


def assert_matches(layer, *, share=None, options=None, plain_layer=None, **stack):
    """With a `share`, the region takes at most that much of the plain peak, and does not warn."""
    expected, plain, _ = run_stack(plain_layer or layer, contextlib.nullcontext(), **stack)
    with warnings.catch_warnings():
        warnings.filterwarnings("error" if share else "ignore", "rematerialize")
        actual, peak, report = run_stack(layer, rematerialize(**options or {}), **stack)
    assert_same(actual, expected)
    assert share is None or peak <= share * plain, f"{peak:.1f} of {plain:.1f} MiB\n{report}"
    return report
