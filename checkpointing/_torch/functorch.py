"""The levels of `torch.func`, and the wrappers that each of them puts around a tensor."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_native: Any = torch._C._functorch

Results = Sequence[Tensor | None]


def transforms() -> list[str]:
    """The running transforms, outermost first: "Grad", "Jvp", "Vmap" or "Functionalize"."""
    return [level.key().name for level in _native.get_interpreter_stack() or ()]


def has_dual_level() -> bool:
    """Whether forward mode is on, through `torch.func.jvp` or `forward_ad.dual_level`."""
    return torch.autograd.forward_ad._current_level >= 0


def has_dual_level_of_its_own() -> bool:
    """Whether forward mode is on without `torch.func.jvp`."""
    from torch._functorch import eager_transforms

    return has_dual_level() and not eager_transforms.JVP_NESTING


def level_of(tensor: Tensor) -> int:
    """The number of the transform whose wrapper it is, counted from one, or a negative number."""
    return _native.maybe_get_level(tensor)


def is_wrapped(tensor: Tensor) -> bool:
    return _native.is_functorch_wrapped_tensor(tensor)


def layers(tensor: Tensor) -> list[Tensor]:
    """`tensor` and all that it wraps, down to a plain tensor. Each may have a graph of its own."""
    found = [tensor]
    while _native.is_functorch_wrapped_tensor(tensor):
        found.append(tensor := _native.get_unwrapped(tensor))
    return found


def has_graph(tensor: Tensor) -> bool:
    """Whether it requires grad at any level. A batched tensor always says that it does not."""
    return any(layer.requires_grad for layer in layers(tensor))


def has_tangent(tensor: Tensor) -> bool:
    """Whether a running `jvp` has wrapped it, as it does with all that it differentiates."""
    levels = {number for number, name in enumerate(transforms(), 1) if name == "Jvp"}
    is_real = tensor.is_floating_point() or tensor.is_complex()
    return is_real and any(level_of(layer) in levels for layer in layers(tensor))


def whole_batch(tensor: Tensor) -> Tensor:
    """The plain tensor inside, with all batch dimensions first. Call this outside transforms."""
    *wrappers, plain = layers(tensor)
    order = list(range(tensor.dim()))
    for dim in map(_native.maybe_get_bdim, filter(_native.is_batchedtensor, wrappers)):
        order = [dim, *(other + (other >= dim) for other in order)]
    return plain.detach().permute(order) if order != sorted(order) else plain.detach()


def batched_by_every_vmap() -> Tensor:
    """A number that each running `vmap` has batched."""
    levels = [one for one in _native.get_interpreter_stack() or () if one.key().name == "Vmap"]
    sizes = [_native.CVmapInterpreterPtr(one).batchSize() for one in levels]
    with outside_transforms():
        tensor = torch.zeros((), dtype=torch.bool, device="cpu").expand(sizes)
    for one in levels:
        tensor = _native._add_batch_dim(tensor, 0, one.level())
    return tensor


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Suspends the running transforms. No operator may be given a wrapped tensor meanwhile."""
    with contextlib.ExitStack() as stack:
        while _native.peek_interpreter_stack() is not None:
            stack.callback(_native.push_dynamic_layer_stack, _native.pop_dynamic_layer_stack())
        yield


def forward_mode_enabled() -> contextlib.AbstractContextManager[Any]:
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def in_grad_level(
    fn: Callable[[list[Tensor]], Results], inputs: Sequence[Tensor], tracked: Sequence[bool]
) -> Results:
    """Calls `fn` as `torch.func.grad` would, but only the `tracked` inputs require grad."""
    from torch._functorch.eager_transforms import enable_inplace_requires_grad

    level = _native._grad_increment_nesting()
    try:
        wrapped = [_native._wrap_for_grad(tensor, level) for tensor in inputs]
        with enable_inplace_requires_grad(True):
            for tensor, flag in zip(wrapped, tracked):
                tensor.requires_grad_(flag)
        with torch.enable_grad():
            results = fn(wrapped)
        return [None if t is None else _native._unwrap_for_grad(t, level) for t in results]
    finally:
        _native._grad_decrement_nesting()


def in_vmap_level(
    fn: Callable[[list[Tensor]], Results],
    inputs: Sequence[Tensor],
    dims: Sequence[int | None],
    size: int,
    randomness: str,
) -> list[tuple[Tensor | None, int | None]]:
    """Calls `fn` as `vmap` would. Returns each result with its batch dimension, if it has one."""
    level = _native._vmap_increment_nesting(size, randomness)
    try:
        pairs = zip(inputs, dims)
        results = fn([t if d is None else _native._add_batch_dim(t, d, level) for t, d in pairs])
        return [(None, None) if t is None else _native._unwrap_batched(t, level) for t in results]
    finally:
        _native._vmap_decrement_nesting()
