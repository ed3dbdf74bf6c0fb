"""Two simulated accelerators, `sim:0` and `sim:1`. `backend.cpp` says what they model.

`install()` makes them the accelerator of the whole process, so `pytest --simulator` is a run of its
own. They have no sparse tensors and no compiler, and their times mean nothing.
"""

import collections
import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import types
from pathlib import Path

import torch

import checkpointing

SOURCE = Path(__file__).with_name("backend.cpp")
DEVICES = 2


@functools.cache
def _library():
    """Builds the backend, which takes about half a minute, unless this version of it is built."""
    home = Path(torch.__file__).parent
    key = hashlib.sha256(SOURCE.read_bytes() + f"{home} {torch.__version__}".encode()).hexdigest()
    path = SOURCE.parents[2] / "build" / f"simulator-{key[:12]}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        options = ["-std=c++20", "-shared", "-fPIC", f"-I{home / 'include'}", "-o", unfinished]
        libraries = [f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}", "-ltorch_cpu", "-lc10"]
        subprocess.run(["g++", SOURCE, *options, *libraries], check=True)
        unfinished.replace(path)
    library = ctypes.CDLL(str(path))
    library.take_counts.restype = ctypes.c_char_p
    library.allocated_bytes.restype = library.peak_bytes.restype = ctypes.c_long
    library.seed_generator.argtypes = [ctypes.c_int, ctypes.c_uint64]
    library.exchange_generator_state.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_bool]
    return library


class Counts(collections.Counter):
    """What the devices have done. The keys are such as `kernel:add` and `bytes:to host`."""

    def of(self, kind):
        """The total of `kernel`, `sync`, `bytes` or `race`."""
        return sum(count for name, count in self.items() if name.partition(":")[0] == kind)


def take_counts():
    """The counts since the last call."""
    lines = _library().take_counts().decode().splitlines()
    return Counts({name: int(count) for name, count in (line.split("=") for line in lines)})


@contextlib.contextmanager
def ignoring(wait):
    """Turns off the waits of the `"side stream"`, the `"default stream"` or `"synchronize"`."""
    _library().ignore_waits((wait or "").encode())
    try:
        yield
    finally:
        _library().ignore_waits(b"")


def _index(device):
    index = device if isinstance(device, int) else torch.device(device).index
    return torch.accelerator.current_device_index() if index is None else index


def _get_rng_state(device="sim"):
    state = torch.get_rng_state()
    _library().exchange_generator_state(_index(device), state.data_ptr(), False)
    return state


def _set_rng_state(state, device="sim"):
    _library().exchange_generator_state(_index(device), state.data_ptr(), True)


def _manual_seed_all(seed):
    for index in range(DEVICES):
        _library().seed_generator(index, seed + index + 1)


def _dropout(tensor, rate, train):
    mask = torch.empty_like(tensor).bernoulli_(1 - rate)
    return tensor * mask * (1 / (1 - rate)), mask.bool()


def _gru_cell(inputs, hiddens, h, input_bias=None, hidden_bias=None):
    inputs, hiddens = (
        _biased(inputs, input_bias).chunk(3, 1),
        _biased(hiddens, hidden_bias).chunk(3, 1),
    )
    reset, keep = (torch.sigmoid(inputs[gate] + hiddens[gate]) for gate in (0, 1))
    return torch.lerp(torch.tanh(inputs[2] + reset * hiddens[2]), h, keep), h.new_empty(0)


def _lstm_cell(inputs, hiddens, c, input_bias=None, hidden_bias=None):
    write, keep, new, read = (_biased(inputs, input_bias) + _biased(hiddens, hidden_bias)).chunk(
        4, 1
    )
    c = keep.sigmoid() * c + write.sigmoid() * new.tanh()
    return read.sigmoid() * c.tanh(), c, c.new_empty(0)


def _biased(gates, bias):
    return gates if bias is None else gates + bias


@functools.cache
def install():
    torch.utils.rename_privateuse1_backend("sim")
    library, module = _library(), types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: DEVICES,
        current_device=torch.accelerator.current_device_index,
        device=lambda device: torch.accelerator.device_index(_index(device)),
        get_device_name=lambda device=None: "the simulator",
        get_rng_state=_get_rng_state,
        set_rng_state=_set_rng_state,
        manual_seed_all=_manual_seed_all,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    torch._register_device_module("sim", module)
    vars(torch.accelerator).update(
        memory_allocated=lambda device=None: library.allocated_bytes(),
        max_memory_allocated=lambda device=None: library.peak_bytes(),
        reset_peak_memory_stats=lambda device=None: library.reset_peak(),
    )
    # PyTorch calls fused kernels for these on any accelerator, and the CPU has none to lend.
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("native_dropout", _dropout, "PrivateUse1")
    kernels.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    return kernels  # The cache keeps the registrations alive.


@functools.cache
def warm_up(dtype):
    """A process copies the constants of verification to a device once, and waits for that."""
    start = torch.ones(4, dtype=dtype, device="sim", requires_grad=True)
    checkpointing.gradient_checkpointing(start, torch.sin, 1).sum().backward()
