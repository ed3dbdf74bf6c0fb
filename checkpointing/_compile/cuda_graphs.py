"""Replays a kernel's launches as one CUDA graph."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._errors import warn
from .._tensors import extent
from .._torch.objects import copy_all

Kernel = Callable[..., Sequence[Tensor]]

_SEVERAL_DEVICES = (
    'compile="cuda-graphs": a part of this loop runs without a CUDA graph, as its tensors are on '
    "several devices. Move all of them, scalars too, to one device."
)


def replayed(kernel: Kernel) -> Kernel:
    """`kernel` as a CUDA graph wherever all its tensors are on one CUDA device, else as it is."""
    captures: dict[object, _Capture | None] = {}
    lock = threading.Lock()

    def call(*inputs: Tensor) -> Sequence[Tensor]:
        devices = {tensor.device for tensor in inputs}
        if len(devices) != 1 or not inputs[0].is_cuda:
            if any(tensor.is_cuda for tensor in inputs):
                warn(_SEVERAL_DEVICES)
            return kernel(*inputs)
        # A capture's buffers are ordered by one stream and filled by one thread at a time.
        with lock, torch.cuda.device(inputs[0].device):
            stream = torch.cuda.current_stream()
            if stream not in captures:
                results = kernel(*inputs)  # This tunes the kernel, which a capture forbids.
                on_device = all(result.device in devices for result in results)
                capture = _Capture(kernel, inputs) if on_device else None
                captures[stream] = capture if capture and capture.gives(results, inputs) else None
                return results
            return (captures[stream] or kernel)(*inputs)

    return call


class _Capture:
    def __init__(self, kernel: Kernel, inputs: Sequence[Tensor]) -> None:
        self._inputs = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in inputs
        ]
        self._graph = torch.cuda.CUDAGraph()
        # Other threads, a data loader's for one, may go on using the device meanwhile.
        # PyTorch's own capture stream is on whichever device was captured first.
        stream = torch.cuda.Stream(inputs[0].device)
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._outputs = list(kernel(*self._inputs))
        self._spans = [_span(tensor) for tensor in self._inputs]
        self._output_spans = [_span(tensor) for tensor in self._outputs]

    def gives(self, results: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
        """Whether a replay gives those results, apart from the order of atomic additions."""
        pairs = zip(self(*inputs), results)
        return all(torch.allclose(a, b, rtol=1e-3, atol=1e-6, equal_nan=True) for a, b in pairs)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        copy_all(self._spans, [_span(tensor) for tensor in inputs])
        self._graph.replay()
        # Copied out, since the next replay overwrites them while backward still needs these.
        copies = [torch.empty_like(span) for span in self._output_spans]
        copy_all(copies, self._output_spans)
        return [copy.as_strided(t.shape, t.stride()) for copy, t in zip(copies, self._outputs)]


def _span(tensor: Tensor) -> Tensor:
    """The stretch of memory that `tensor` covers: copying it keeps any strides, zero included."""
    count = extent(tensor.shape, tensor.stride()) if tensor.numel() else 0
    return tensor.as_strided((count,), (1,))
