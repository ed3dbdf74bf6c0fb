"""Records a call of Inductor's code, and a launch of a Triton kernel, as one operation each."""

import functools
import numbers
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._operators import Uninitialised, written_arguments
from .._tensors import covers_its_storage, nbytes, storage_behind, whole
from .._torch import foreign_patches
from .._torch.compiler import is_called_by_compiled_code, updated_inputs_of_a_forward_graph
from .._torch.dispatch import methods_hidden_from_dynamo
from .._torch.modes import (
    lifting_the_first_calls_check,
    without_dispatch_modes,
    without_function_modes,
)
from .._torch.patching import Listener
from . import calls, reasons
from .calls import unobserved_by
from .usage import Usage

if TYPE_CHECKING:
    from .._native.extension import Recorder

_MOST_REMEMBERED = 4096
# For a kernel, its grid and its shapes: whether it fills the empty buffers that it is given.
_fills: dict[Hashable, bool] = {}


@methods_hidden_from_dynamo
class Kernels:
    def __init__(self, recorder: "Recorder", usage: Usage) -> None:
        self._recorder, self._usage = recorder, usage

    def listeners(self) -> list[Listener]:
        return [
            (foreign_patches.version_raises, self._raise_versions),
            (foreign_patches.inductor_calls, self._call_graph),
            (foreign_patches.triton_launches, self._launch),
            (foreign_patches.interpreted_triton_launches, self._launch),
            (foreign_patches.triton_tuning, self._tune),
        ]

    def _raise_versions(self, run: Callable[..., None], tensors: Iterable[Tensor]) -> None:
        """AOTAutograd announces a graph's writes before they happen, so it is not too late."""
        tensors = list(tensors)
        if self._recorder.is_observing() and is_called_by_compiled_code():
            with unobserved_by(self._recorder):
                for value in map(self._recorder.value_of, tensors):
                    if value is not None and value.stored is not None:
                        value.stored.copy()
        run(tensors)

    def _call_graph(self, run: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
        """AOTAutograd has recorded which inputs a graph updates. Its draws and effects are seen."""
        updated = updated_inputs_of_a_forward_graph(graph)
        again = functools.partial(run, graph)
        with lifting_the_first_calls_check() as check:

            def first() -> Any:
                with check:
                    return again(inputs)

            if updated is None or not self._can_record(inputs):
                return first()
            results = calls.record(first, again, list(inputs), updated, id(graph))
        with without_function_modes():
            made = [r for r in results if isinstance(r, Tensor) and self._recorder.has_made(r)]
            self._usage.largest_call = max(self._usage.largest_call, nbytes(made))
        return results

    def _launch(
        self, run: Callable[..., Any], kernel: Any, /, *args: Any, grid: Any, **kwargs: Any
    ) -> Any:
        named = dict(zip(kernel.arg_names, args)) | kwargs
        pointers = frozenset(name for name, item in named.items() if isinstance(item, Tensor))
        can_record = not kwargs["warmup"] and not kernel.pre_run_hooks
        can_record = can_record and self._can_record(list(named.values()))
        if not can_record or (written := written_arguments(kernel.fn, pointers)) is None:
            return run(kernel, *args, grid=grid, **kwargs)
        launch = _Launch(run, kernel, list(named), grid)
        arguments, recorder = list(named.values()), self._recorder
        updated = [position for position, name in enumerate(named) if name in written]
        with without_function_modes(), without_dispatch_modes():
            empty = [position for position in updated if self._is_empty(arguments[position])]
            for position in empty:
                recorder.set_contents(arguments[position], None)
        first = functools.partial(launch.first, arguments, updated, empty)
        try:
            return calls.record(first, launch.again, arguments, updated, 0)
        finally:
            with without_function_modes(), without_dispatch_modes():
                for position in [] if launch.has_filled else updated:
                    recorder.set_unknown(arguments[position], reasons.FOREIGN)

    def _tune(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An autotuner launches a kernel many times, and none of those is worth a replay."""
        why = self._recorder.why_paused
        try:
            self._recorder.why_paused = why or reasons.FOREIGN
            return run(*args, **kwargs)
        finally:
            self._recorder.why_paused = why

    def _can_record(self, arguments: list[Any]) -> bool:
        if self._recorder.why_paused == reasons.LOOPS or not calls.can_record(self._recorder):
            return False
        with without_function_modes():
            return all(map(_is_recordable, arguments))

    def _is_empty(self, tensor: Tensor) -> bool:
        contents = self._recorder.contents_of(tensor)
        is_unwritten = isinstance(contents, Uninitialised) and not contents.written
        return is_unwritten and covers_its_storage(tensor)


def _is_recordable(argument: Any) -> bool:
    if isinstance(argument, Tensor):
        return storage_behind(argument) is not None
    is_constant = type(argument).__module__.startswith("triton.language")  # It is a `dtype`, say.
    return is_constant or argument is None or isinstance(argument, (numbers.Number, str))


class _Launch:
    """One launch. It holds no tensor, and the user's function for the grid runs only once."""

    def __init__(self, run: Callable[..., Any], kernel: Any, names: list[str], grid: Any) -> None:
        self._run, self._kernel, self._names, self._grid = run, kernel, names, grid
        self.has_filled = False

    def again(self, arguments: list[Any]) -> Any:
        return self._run(
            self._kernel, grid=self._evaluate_grid, **dict(zip(self._names, arguments))
        )

    def first(self, arguments: list[Any], updated: list[int], empty: list[int]) -> Any:
        """A kernel may leave a part of a buffer unwritten, which a replay would not give again.

        So the first time with these shapes, it also runs on copies with every empty bit flipped.
        """
        key = self._kernel.fn, *((a.shape, a.stride()) for a in arguments if isinstance(a, Tensor))
        trial = _with_copies(arguments, updated, empty) if empty and key not in _fills else None
        returned = self.again(arguments)
        if trial is not None:
            self.again(trial)
            if len(_fills) >= _MOST_REMEMBERED:
                _fills.clear()
            _fills[key] = all(torch.equal(_bytes(trial[p]), _bytes(arguments[p])) for p in empty)
        self.has_filled = not empty or _fills.get(key, False)
        return returned

    def _evaluate_grid(self, meta: dict[str, Any]) -> Any:
        if callable(self._grid):
            self._grid = self._grid(meta)
        return self._grid


def _with_copies(arguments: list[Any], updated: list[int], empty: list[int]) -> list[Any]:
    copies = {id(arguments[p].untyped_storage()): _bytes(arguments[p]).clone() for p in updated}
    for key in {id(arguments[position].untyped_storage()) for position in empty}:
        copies[key].bitwise_not_()

    def moved(item: Any) -> Any:
        copy = copies.get(id(item.untyped_storage())) if isinstance(item, Tensor) else None
        if copy is None:
            return item
        flat = whole(copy.untyped_storage(), item.dtype)
        return flat.as_strided(item.shape, item.stride(), item.storage_offset())

    return list(map(moved, arguments))


def _bytes(tensor: Tensor) -> Tensor:
    return whole(tensor.untyped_storage())
