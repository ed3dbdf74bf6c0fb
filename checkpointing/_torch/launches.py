"""Reads the calls that the Python wrapper of Inductor's CPU kernels makes, without making them.

The wrapper is straight-line code. It runs here on views that have no data and no methods, among
globals that hold only what is understood. Anything else in it therefore raises, and is not missed.
"""

import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


@dataclasses.dataclass(frozen=True)
class View:
    """Elements of a buffer. The buffers are numbered from the kernel's first input."""

    buffer: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0


class Launch(NamedTuple):
    """A call that returns nothing. Its arguments are views, constant tensors and numbers."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Launches(NamedTuple):
    calls: list[Launch]
    allocated: list[Tensor]  # These meta tensors describe the buffers that follow the inputs.
    outputs: list[View]


def uninitialised(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A CPU tensor that no observer has seen empty, since none will see a kernel fill it."""
    guards: Any = torch._C._dynamo.guards
    return guards._empty_strided_cpu(tuple(shape), tuple(stride), dtype)


def with_products(wrapper: Any, products: Any) -> Any:
    """A copy of the wrapper that calls the `mm` and `addmm` of `products`."""
    function = getattr(wrapper, "__func__", wrapper)
    names = getattr(function, "__globals__", {})
    if "extern_kernels" not in names or function.__closure__:
        return wrapper
    kernels = copy.copy(names["extern_kernels"])
    kernels.mm, kernels.addmm = products.mm, products.addmm
    own = types.FunctionType(function.__code__, {**names, "extern_kernels": kernels})
    return own if function is wrapper else types.MethodType(own, wrapper.__self__)


def launches_of(wrapper: Any, inputs: Sequence[Tensor]) -> Launches | None:
    """None unless the wrapper only allocates on the CPU, and calls fused kernels and BLAS."""
    found = Launches([], [], [])

    def allocate(shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> View:
        found.allocated.append(torch.empty_strided(shape, stride, dtype=dtype, device="meta"))
        return View(len(inputs) + len(found.allocated) - 1, shape, stride)

    def reinterpret(view: View, shape: tuple[int, ...], stride: tuple[int, ...], by: int) -> View:
        return View(view.buffer, shape, stride, view.offset + by)

    def launch(function: Callable[..., Any], *args: Any) -> None:
        found.calls.append(Launch(function, args, {}))

    def multiply(function: Callable[..., Any], *args: Any, out: View, **kwargs: Any) -> None:
        found.calls.append(Launch(function, args, {**kwargs, "out": out}))

    names: dict[str, Any] = {
        "__builtins__": {},
        "torch": types.SimpleNamespace(
            **{name: item for name, item in vars(torch).items() if isinstance(item, torch.dtype)}
        ),
        "empty_strided_cpu": allocate,
        "reinterpret_tensor": reinterpret,
    }
    try:
        function = getattr(wrapper, "__func__", wrapper)
        for name, item in function.__globals__.items():
            if isinstance(item, Tensor):
                names[name] = item
            elif name.startswith("cpp_fused"):
                names[name] = functools.partial(launch, item)
            elif name == "extern_kernels":
                products = {n: functools.partial(multiply, getattr(item, n)) for n in _PRODUCTS}
                names[name] = types.SimpleNamespace(**products)
        views = [View(index, tuple(t.shape), t.stride()) for index, t in enumerate(inputs)]
        owner = () if function is wrapper else (None,)
        found.outputs.extend(types.FunctionType(function.__code__, names)(*owner, views))
    except (NameError, AttributeError, TypeError):
        return None
    is_understood = all(t.is_cpu for t in inputs) and all(type(v) is View for v in found.outputs)
    return found if is_understood else None
