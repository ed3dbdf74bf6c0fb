"""The patches through which a region or a loop sees what is no operator.

Each passes other threads' calls on unchanged.
"""

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .dispatch import hidden_from_dynamo
from .patching import Patch, Undo, override, replace
from .step_patches import without_note


def _install_hook_allowance(undo: Undo) -> None:
    owner, name = torch._C._autograd, "_saved_tensors_hooks_disable"
    disable = getattr(owner, name)

    def unless_allowed(message: str, *more: Any) -> None:
        # The compiler gives a second argument, and needs the hooks to be disabled.
        if more or not any(allows() for allows in hook_allowance.thread.callbacks):
            disable(message, *more)

    replace(undo, owner, name, disable, unless_allowed)


# While a listener returns True, its thread's `torch.func.grad` runs under saved-tensor hooks, which
# it would refuse. They must leave its wrapped tensors alone. This can go once PyTorch allows that.
hook_allowance = Patch(_install_hook_allowance)


def _intercepted(patch: Patch, original: Callable[..., Any]) -> Callable[..., Any]:
    @hidden_from_dynamo
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not (callbacks := patch.thread.callbacks):
            return original(*args, **kwargs)
        run = original
        for callback in callbacks:
            run = functools.partial(callback, run)
        return run(*args, **kwargs)

    return functools.update_wrapper(call, original)


def intercepted_builtin(frame: types.FrameType) -> Any:
    """The native method that the program meant to call, if that frame is one of these patches."""
    if frame.f_globals is not globals() or frame.f_code.co_name != "call":
        return None
    original, args = frame.f_locals["original"], frame.f_locals["args"]
    return original.__get__(args[0]) if type(original) is types.MethodDescriptorType else None


def _intercepting(module: str, kind: str, name: str) -> Patch:
    """A listener is called in place of that method, with the method as its first argument."""

    def install(undo: Undo) -> None:
        owner = getattr(sys.modules[module], kind)
        original = getattr(owner, name)
        if name in vars(owner):
            replace(undo, owner, name, original, intercepted(original))
        else:
            override(undo, owner, name, intercepted(original))

    # Each loop installs these anew.
    intercepted = functools.lru_cache(1)(lambda original: _intercepted(patch, original))
    patch = Patch(install, module)
    return patch


numpy_calls = _intercepting("torch", "Tensor", "numpy")
pointer_calls = _intercepting("torch", "Tensor", "data_ptr")
storage_resizes = _intercepting("torch", "UntypedStorage", "resize_")
version_raises = _intercepting("torch", "_C", "_increment_version")
inductor_calls = _intercepting("torch._inductor.output_code", "CompiledFxGraph", "__call__")
triton_launches = _intercepting("triton.runtime.jit", "JITFunction", "run")
triton_tuning = _intercepting("triton.runtime.autotuner", "Autotuner", "_bench")
interpreted_triton_launches = _intercepting(
    "triton.runtime.interpreter", "InterpretedFunction", "run"
)


def _install_assignments(undo: Undo) -> None:
    native = vars(torch._C.TensorBase)["data"]
    assign = _intercepted(parameter_assignments, native.__set__)
    override(undo, nn.Parameter, "data", property(native.__get__, assign))


# The same, for `parameter.data = other`.
parameter_assignments = Patch(_install_assignments)

# For each recorder that is alive, by its id: itself, and what is shown each tensor that it unpacks.
_recorders: dict[int, tuple[weakref.ref[Any], weakref.WeakMethod[Any]]] = {}


def _original_of(saved: Any, function: type) -> Callable[[Tensor], Tensor]:
    """What turns the tensor that autograd unpacks from `saved` into the one that was saved."""
    found = _recorders.get(id(getattr(getattr(saved, "unpack_hook", None), "__self__", None)))
    if found is None:
        return lambda tensor: tensor
    recorder: Any = found[0]()
    show: Any = found[1]()
    packed = without_note(saved.data)
    identity = recorder.identity(packed)

    def original(tensor: Tensor) -> Tensor:
        show(function, tensor)
        # If it has died, this tensor takes its place for all nodes.
        if isinstance(identity, tuple):
            tensor.__class__, tensor.__dict__ = identity
            return recorder.revive(packed, tensor)
        if isinstance(identity, dict):  # These are the attributes of a wrapper.
            tensor.__dict__ = identity | vars(tensor)
            return tensor
        return tensor if identity is None else identity

    return original


def _install_originals(undo: Undo) -> None:
    native = vars(torch._C._FunctionBase)["saved_tensors"]

    def saved_tensors(ctx: Any) -> tuple[Tensor, ...]:
        # These come first, since a Function may ask for its tensors to be cleared on access.
        originals = [_original_of(saved, ctx._forward_cls) for saved in ctx._raw_saved_tensors]
        tensors = native.__get__(ctx)
        if len(originals) != len(tensors):  # They are the tensors that were saved for `jvp`.
            return tensors
        return tuple(original(tensor) for original, tensor in zip(originals, tensors))

    owner = torch.autograd.function.BackwardCFunction
    override(undo, owner, "saved_tensors", property(saved_tensors))


_originals = Patch(_install_originals)


def returning_saved_originals(recorder: Any, show: Callable[[type, Tensor], None]) -> None:
    """While `recorder` lives, `ctx.saved_tensors` gives the very tensors that it has packed.

    The method `show` first gets the Function's class and each tensor. Under saved-tensor hooks,
    autograd makes a new tensor of whatever the unpack hook returns.
    """
    user, _recorders[id(recorder)] = object(), (weakref.ref(recorder), weakref.WeakMethod(show))
    weakref.finalize(recorder, _recorders.pop, id(recorder))
    weakref.finalize(recorder, _originals.release, user)
    _originals.acquire(user)
