"""Estimates a call's time and memory from its shapes, so that every run and rank decides alike.

The time is a roofline's: a launch, the bytes that are moved, and the arithmetic. Only its ratios
between operators matter. A wrong estimate costs time or memory, and never changes a result.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from .facts import Operator

Shape = Sequence[int]


class Estimate(NamedTuple):
    cost: float  # This is in nanoseconds, and the rest are in bytes.
    results: int  # What it allocates and returns. A recorder corrects this after the first call.
    scratch: int  # What its kernel allocates and frees again.
    backward_scratch: int  # What its node allocates beside the gradients for its inputs.


class _Machine(NamedTuple):
    launch: float  # This is in nanoseconds, and the rest are rates for each nanosecond.
    bytes_moved: float
    flops: float
    draws: float


_HOST, _ACCELERATOR = _Machine(2000, 20, 100, 0.2), _Machine(5000, 1000, 100_000, 100)

_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_addmm_activation"})
# The gradient of one of these is made in one step, with no temporary.
_LINEAR = _PRODUCTS | {"add", "sub", "neg", "sum", "mean", "clone", "copy", "to_copy", "cat"}
_LINEAR |= {"grouped_mm"}
# An operator with one of these in its name does about a row's work for each element.
_CUBIC = ("linalg", "cholesky", "solve", "cdist", "fft", "sort")
_RNN_RESULTS = 17  # With its workspace, oneDNN's LSTM returns this many times its output.


def estimate(
    operator: Operator,
    tensors: Sequence[tuple[int, Shape, int]],
    integers: Mapping[int, Sequence[int]],
    is_on_host: bool,
) -> Estimate:
    """Arguments are given by their positions. Each tensor also has its shape and its item size."""
    name, shapes = operator.name.strip("_"), [shape for _, shape, _ in tensors]
    options = {operator.names[position]: numbers for position, numbers in integers.items()}
    itemsize = tensors[0][2] if tensors else 4
    if "dtype" in options or "size" in options:
        itemsize = max(itemsize, 4)
    elements, flops = _work(operator, shapes, options)
    read, result = sum(math.prod(shape) * size for _, shape, size in tensors), elements * itemsize
    machine = _HOST if is_on_host else _ACCELERATOR
    cost = machine.launch + (read + result) / machine.bytes_moved + flops / machine.flops
    if operator.is_random and "attention" not in name:
        cost += elements / machine.draws
    weights = read - math.prod(shapes[0]) * itemsize if shapes else 0
    scratch = _scratch(operator, read, weights, result)
    if name == "convolution" and is_on_host and not options["transposed"][0]:
        channels = max(1, shapes[1][0])
        if itemsize == 8:  # oneDNN has no float64, so the input is unfolded into columns.
            columns = result // channels * math.prod(shapes[1][1:])
            scratch = columns, columns
        else:  # Its own layout rounds the channels up to a multiple of 16.
            padded = result // channels * 16 * math.ceil(channels / 16)
            scratch = _scratch(operator, read, weights, padded)
    return Estimate(cost, 0 if operator.written else result, *scratch)


def _scratch(operator: Operator, read: int, weights: int, result: int) -> tuple[int, int]:
    """The temporaries of its kernel and of its node, as they were measured with oneDNN."""
    name = operator.name.strip("_")
    if operator.is_opaque:
        return 0, 0
    if "conv" in name:  # A library copies the tensors into a layout of its own.
        return max(read, result), read + result
    if name == "mkldnn_rnn_layer":
        return 4 * result // _RNN_RESULTS + 2 * weights, 5 * result // _RNN_RESULTS + 2 * weights
    if name in ("mul", "native_batch_norm"):
        return 0, result
    return 0, 0 if name in _LINEAR or _has_a_backward_kernel(operator.name) else 2 * result


def _work(
    operator: Operator, shapes: Sequence[Shape], options: Mapping[str, Sequence[int]]
) -> tuple[int, int]:
    """The elements of the result, and the arithmetic that is more than one pass over them."""
    name, counts = operator.name, [math.prod(shape) for shape in shapes]
    if operator.is_opaque:  # It is taken to be about as dear as a product.
        return max(counts, default=0), 4 * sum(counts[:1]) * math.prod(
            shapes[0][-1:] if shapes else ()
        )
    if "size" in options or not shapes:
        return math.prod(options.get("size", ())), 0
    first = shapes[0]
    if name in _PRODUCTS and not operator.written:
        left, right = shapes[-2:]
        elements = math.prod(left[:-1]) * (right[-1] if len(right) > 1 else 1)
        return elements, 2 * elements * left[-1]
    if name == "_grouped_mm":
        elements = math.prod(first[-2:-1]) * shapes[1][-1]
        return elements, 2 * elements * first[-1]
    if name in ("convolution", "_convolution"):
        weight, strides = shapes[1], math.prod(options["stride"])
        places = first[0] * math.prod(first[2:])
        if options["transposed"][0]:
            return places * strides * weight[1] * options["groups"][0], 2 * places * counts[1]
        return places // strides * weight[0], 2 * places // strides * counts[1]
    if name == "convolution_backward":
        return counts[1] + counts[2], 4 * counts[0] * math.prod(shapes[2][1:])
    if "scaled_dot_product" in name:
        return counts[0], 4 * counts[0] * shapes[1][-2]
    if name == "mkldnn_rnn_layer":
        outputs = math.prod(first[:-1]) * shapes[2][-1]
        return _RNN_RESULTS * outputs, 2 * math.prod(first[:-1]) * sum(counts[1:3])
    if "rnn" in name:
        return 8 * counts[0], 2 * math.prod(first[:-1]) * sum(counts[1:3])
    if name == "embedding":
        return counts[1] * math.prod(first[1:]), 0
    if name == "index_select" and first:
        return counts[1] * counts[0] // max(1, first[options["dim"][0]]), 0
    if name.startswith("nll_loss"):
        return counts[1], 0
    if name in ("sum", "mean") and first:
        reduced = {dim % len(first) for dim in options.get("dim") or range(len(first))}
        return math.prod(size for dim, size in enumerate(first) if dim not in reduced), 0
    if name == "repeat":
        return counts[0] * math.prod(options["repeats"]), 0
    if "output_size" in options:
        sizes = options["output_size"]
        return math.prod(first[: -len(sizes) or None]) * math.prod(sizes), 0
    if operator.gathers or name.startswith("_foreach"):
        return sum(counts), 0
    if torch.Tag.pointwise in operator.op.tags:
        sizes = [max(n) for n in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)]
        return math.prod(sizes), 0
    is_cubic = first and any(word in name for word in _CUBIC)
    return max(counts), 4 * counts[0] * first[-1] if is_cubic else 0


@functools.cache
def _has_a_backward_kernel(name: str) -> bool:
    stem = {"relu": "threshold", "embedding": "embedding_dense"}.get(name, name)
    stem = stem.removesuffix("_forward").removesuffix("_")
    return any(hasattr(torch.ops.aten, stem + end) for end in ("_backward", "_backward_data"))
