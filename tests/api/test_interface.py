"""The public names and signatures. A later release may add to them, and change none."""

import inspect
import subprocess
import sys

import pytest
import torch

import checkpointing
from checkpointing._api.options import Options
from checkpointing._loop.loop import Settings

SIGNATURES = {
    "gradient_checkpointing": "(state, body_fn, total_iterations, block_size=16, "
    "checkpoint_last_iter=True, **options)",
    "scan": "(step_fn, init, xs=None, *, length=None, dim=0, reverse=False, stack=True, **options)",
    "while_loop": "(cond_fn, body_fn, state, *, max_steps=None, **options)",
    "checkpoint": "(fn=None, *arguments, **options)",
    "surrogate_loss": "(loss_fn, state, *, weight=1.0)",
    "rematerialize": "(target=None, /, *, memory_budget=None, keep=None, block_size=None, "
    "offload='cpu', verify=True)",
    "is_recomputing": "()",
    "profile": "(step_fn, init, xs=None, *, dim=0, offload='cpu', preserve=())",
    "plan": "(profile, length, memory_budget)",
}
FUNCTIONS = {
    "GradientCheckpointBlock": ("apply", "(structure, block_size, body_fn, *flat_state)"),
    "GradientCheckpointWrapper": ("apply", "(body_fn, *args)"),
    "SurrogateLoss": ("forward", "(ctx, loss_fn, *tensors)"),
}


def signature(fn):
    parameters = inspect.signature(fn).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_names():
    public = {name for name in vars(checkpointing) if not name.startswith("_")}
    assert public == set(checkpointing.__all__) == {*SIGNATURES, *FUNCTIONS, "CheckpointError"}
    assert issubclass(checkpointing.CheckpointError, RuntimeError)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    assert signature(getattr(checkpointing, name)) == SIGNATURES[name]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name):
    function, (method, expected) = getattr(checkpointing, name), FUNCTIONS[name]
    assert issubclass(function, torch.autograd.Function)
    assert signature(getattr(function, method)) == expected


def test_options_and_their_defaults():
    assert vars(Settings()) == {
        "block_size": None,
        "checkpoints": None,
        "memory_budget": None,
        "offload": "cpu",
        "preserve": (),
        "verify": True,
        "static": False,
        "compile": False,
        "progress": False,
    }
    assert set(Options.__annotations__) == set(vars(Settings()))


@pytest.mark.slow
def test_an_eager_loop_imports_no_compiler_and_no_extra():
    program = (
        "import sys, torch, checkpointing\n"
        "h = torch.ones(2, requires_grad=True)\n"
        "checkpointing.gradient_checkpointing(h, torch.sin, 300).sum().backward()\n"
        "print([name for name in ('torch._dynamo', 'matplotlib', 'checkpointing._compile')"
        " if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr


@pytest.mark.slow
def test_import_needs_none_of_the_private_names_of_torch():
    program = (
        "import torch\n"
        "from torch._functorch import eager_transforms, vmap\n"
        "from torch.utils import _python_dispatch as dispatch\n"
        "del vmap._add_batch_dim, eager_transforms._wrap_for_grad, torch._C._FunctionBase\n"
        "del torch._C._functions, dispatch._disable_current_modes, dispatch.TorchDispatchMode\n"
        "del torch.autograd._engine_run_backward, torch._C._autograd\n"
        "import checkpointing"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
