"""Corrections to Inductor's code, in force only while our own kernels compile."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import config, ir
from torch._inductor.codegen.cpp import CppKernel, CppVecKernel, OuterLoopFusedKernel
from torch._inductor.codegen.cpp_utils import cexpr_index
from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.utils import IndentedBuffer

from .patching import Undo, replace

REVISION = 6  # This is in the key of Inductor's cache. Raise it when a correction changes.
_FEWEST_PER_FORK = 1 << 14

_write_store: Any = CppVecKernel._get_store_line
_write_loops: Any = CppKernel.codegen_loops_impl
_reduce: Any = vars(ir.Reduction)["create"]


@contextlib.contextmanager
def applied() -> Iterator[None]:
    with contextlib.closing(Undo()) as undo:
        replace(undo, CppKernel, "codegen_loops_impl", _write_loops, _check_indices_on_one_thread)
        replace(undo, CppVecKernel, "_get_store_line", _write_store, _store_masks_without_branches)
        replace(undo, ir.Reduction, "create", _reduce, classmethod(_find_extremes_in_one_loop))
        for kind in (CppKernel, CppVecKernel):
            replace(undo, kind, "store", kind.store, _scattering_without_atomics(kind.store))
        if torch.__version__ < "2.14.1":
            name = "recompute_size_and_body"
            replace(
                undo, SchedulerNode, name, getattr(SchedulerNode, name), _reshape_and_still_wait
            )
        yield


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


def _find_extremes_in_one_loop(kind: Any, *args: Any, **kwargs: Any) -> Any:
    """Inductor orders nested loops by their strides, and then numbers the elements in that order.

    So `argmax` of a transposed tensor would be wrong, and so would the gradient of its pooling.
    """
    sizes, load = kwargs.get("reduction_ranges", ()), kwargs.get("inner_fn")
    if kwargs.get("reduction_type") in ("argmax", "argmin") and len(sizes) > 1 and load:
        kwargs["reduction_ranges"] = [math.prod(sizes)]
        unflatten = ir.View.dynamic_reshape_indexer(sizes, kwargs["reduction_ranges"])
        kwargs["inner_fn"] = lambda index, place: load(index, unflatten(place))
    return _reduce.__func__(kind, *args, **kwargs)


def _store_masks_without_branches(
    kernel: Any, value: Any, buffer: str, index: Any, dtype: torch.dtype, accu_store: bool = False
) -> Any:
    """ATen stores a vector mask with a branch for each lane, which makes a ReLU ten times slower.

    This converts it to floats, and leaves a loop that the C++ compiler vectorises.
    """
    is_mask = dtype == torch.bool and getattr(value, "dtype", None) == torch.bool and not accu_store
    if not is_mask or kernel._try_get_const_stride(index, kernel.itervars[kernel.tiling_idx]) != 1:
        return _write_store(kernel, value, buffer, index, dtype, accu_store)
    floats = kernel.get_to_dtype_expr(value, torch.float, torch.bool)
    code = IndentedBuffer()
    code.writeline(
        f"{{ float lanes[{kernel._get_vec_type(torch.float)}::size()]; {floats}.store(lanes); "
        f"for (int64_t lane = 0; lane < {cexpr_index(kernel.num_elems)}; ++lane) "
        f"{buffer}[{cexpr_index(index)} + lane] = lanes[lane] != 0; }}"
    )
    return code


def _scattering_without_atomics(store: Any) -> Any:
    """A scatter checks its indices and so runs on one thread, where atomics only cost time."""

    def store_serially(kernel: Any, name: str, index: Any, value: Any, mode: Any = None) -> None:
        threads = kernel.num_threads
        if mode == "atomic_add":
            kernel.num_threads, kernel.needs_one_thread = 1, True
        store(kernel, name, index, value, mode)
        kernel.num_threads = threads

    return store_serially


def _check_indices_on_one_thread(kernel: Any, nest: Any, code: Any, threads: Any) -> None:
    """An index out of bounds throws, which inside an OpenMP region ends the process.

    Every supported version needs this.
    """
    with contextlib.ExitStack() as stack:
        if _needs_one_thread(nest) or _would_fork_in_a_loop(nest):
            threads.close()
            stack.enter_context(config.patch({"cpp.threads": 1, "cpp.dynamic_threads": False}))
        _write_loops(kernel, nest, code, threads)


def _would_fork_in_a_loop(nest: Any) -> Any:
    """Inductor may start threads for a short inner loop, in each turn of the loops around it."""
    first = nest.max_parallel_depth().start_depth
    return first > 0 and math.prod(loop.size for loop in nest.loops[first:]) < _FEWEST_PER_FORK


def _needs_one_thread(nest: Any) -> bool:
    if isinstance(nest.kernel, OuterLoopFusedKernel):
        return any(map(_needs_one_thread, nest.kernel.inner))
    return any(
        kernel.assert_function in lines.getvalue() or hasattr(kernel, "needs_one_thread")
        for kernel in nest.kernel.kernels
        for lines in (kernel.loads, kernel.compute)
    )
