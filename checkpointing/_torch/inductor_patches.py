"""Corrections to Inductor's code and its wrapper, in force only while our own kernels compile."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch._aot_autograd.runtime_wrappers import _FirstInvocationContext
from torch._inductor import config
from torch._inductor.codegen.cpp import CppKernel, OuterLoopFusedKernel
from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import SchedulerNode

from .patching import Undo, replace

REVISION = 2  # This is in the key of Inductor's cache. Raise it when a correction changes.

_write_loops: Any = CppKernel.codegen_loops_impl
_expect_first_call: Any = _FirstInvocationContext.__init__


@contextlib.contextmanager
def applied() -> Iterator[None]:
    with contextlib.closing(Undo()) as undo:
        replace(undo, CppKernel, "codegen_loops_impl", _write_loops, _check_indices_on_one_thread)
        replace(undo, _FirstInvocationContext, "__init__", _expect_first_call, _as_if_called_before)
        if torch.__version__ < "2.14.1":
            name = "recompute_size_and_body"
            replace(
                undo, SchedulerNode, name, getattr(SchedulerNode, name), _reshape_and_still_wait
            )
        yield


def _as_if_called_before(context: Any) -> None:
    """A kernel's first call would run under a dispatch mode, which looks for aliases.

    An operator that is called from that mode ignores the lazy conjugates that it makes itself, so
    complex `pinv` gives another result. Every supported version needs this.
    """
    context._is_first = False


def _reshape_and_still_wait(node: Any, *args: Any, **kwargs: Any) -> None:
    """Reshaping a loop to fuse it, Inductor forgets which in-place writes it must wait for.

    The loop may then read a tensor before a scatter into it. Later versions pass
    `test_a_scatter_comes_before_its_readers` without this.
    """
    waits: Any = [dep for dep in node.read_writes.reads if not isinstance(dep, MemoryDep)]
    node._compute_attrs(*args, **kwargs)
    node.set_read_writes(node.read_writes.rename(node.mutation_renames))
    for dep in waits:
        node.add_fake_dep(dep)


def _check_indices_on_one_thread(kernel: Any, nest: Any, code: Any, threads: Any) -> None:
    """An index out of bounds throws, which inside an OpenMP region ends the process.

    Every supported version needs this.
    """
    with contextlib.ExitStack() as stack:
        if _checks_indices(nest):
            threads.close()
            stack.enter_context(config.patch({"cpp.threads": 1, "cpp.dynamic_threads": False}))
        _write_loops(kernel, nest, code, threads)


def _checks_indices(nest: Any) -> bool:
    if isinstance(nest.kernel, OuterLoopFusedKernel):
        return any(map(_checks_indices, nest.kernel.inner))
    return any(
        kernel.assert_function in lines.getvalue()
        for kernel in nest.kernel.kernels
        for lines in (kernel.loads, kernel.compute)
    )
