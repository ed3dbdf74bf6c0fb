"""The TF32 settings that lie above each kernel's own: the legacy flags, and those of a backend.

PyTorch refuses to read a legacy flag that disagrees with the newer ones. A replay that restored
only the newer ones would therefore fail in any code that reads `allow_tf32`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_native: Any = torch._C
_BACKENDS = ("generic", "cuda", "mkldnn")


class GeneralFlags(NamedTuple):
    """A legacy flag is None if it cannot be read."""

    matmul: str | None
    cudnn: bool | None
    backends: list[str]


def general_flags(*, insist: bool = False) -> GeneralFlags:
    """With `insist` it reads the legacy flags in any case, by changing the kernels' own."""
    matmul = _read(_native._get_float32_matmul_precision)
    cudnn = _read(_native._get_cudnn_allow_tf32)
    backends = list(map(_native._get_fp32_precision_getter, _BACKENDS, ["all"] * len(_BACKENDS)))
    if insist and None in (matmul, cudnn):
        for kernel in ("cuda", "matmul"), ("mkldnn", "matmul"), ("cuda", "conv"), ("cuda", "rnn"):
            _native._set_fp32_precision_setter(*kernel, "ieee")
        matmul = _native._get_float32_matmul_precision()
        cudnn = _read(_native._get_cudnn_allow_tf32) is None  # Only True disagrees with "ieee".
    return GeneralFlags(matmul, cudnn, backends)


def set_general_flags(flags: GeneralFlags) -> None:
    for name, value in zip(_BACKENDS, flags.backends):
        if _native._get_fp32_precision_getter(name, "all") != value:
            _native._set_fp32_precision_setter(name, "all", value)
    if flags.matmul not in (None, _read(_native._get_float32_matmul_precision)):
        _native._set_float32_matmul_precision(flags.matmul)
    if flags.cudnn not in (None, _read(_native._get_cudnn_allow_tf32)):
        _native._set_cudnn_allow_tf32(flags.cudnn)


def _read(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except RuntimeError:
        return None
