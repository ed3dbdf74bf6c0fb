"""One call of a function: its forward pass, the dropping of its saved tensors, and its replay."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from .._errors import CheckpointError, add_note
from .._loop import scope
from .._loop.loop import Settings
from .._restore.call import CallState
from .._storage import open_tier
from .._tape.region import suspended
from .._tensors import SMALL, is_plain, nbytes
from .._torch import modes
from .._torch.dispatch import methods_hidden_from_dynamo
from .._torch.foreign_patches import returning_saved_originals
from .._torch.graph import Ownership
from .._torch.objects import base_of, storage_address
from .._torch.patches import function_calls, module_calls
from .._torch.patching import Listener, listen, stop_listening
from .._torch.rerunning import call_as_a_forward_pass, call_saving_alike, running_node
from .._tree import tensors_in
from .._verify.compare import is_identical
from . import attributes, verification
from .accesses import Accesses
from .arguments import Argument, Inputs
from .backward import Backward, running_backward
from .loops import note_loop_in
from .recording import Recording, Refill, Run
from .saved import Saved
from .side_effects import sparing_the_callers_graph

_ONLY_IN_A_REPLAY = (
    "This was raised in backward, while a checkpoint ran its function again. The forward pass ran "
    "without it, so the function may use something that is used up or has changed, such as an "
    "iterator. checkpointing.rematerialize runs the Python only once."
)
_REPLAYING = scope.Scope(recomputing=True)


@methods_hidden_from_dynamo
class Region:
    """Autograd's nodes keep it alive through its unpack hook."""

    def __init__(self, fn: Callable[..., Any], settings: Settings) -> None:
        self._fn, self._settings = fn, settings
        self._lock = threading.RLock()  # Backward has a thread for each device.
        self._dropped: dict[int, weakref.ref[Saved]] = {}  # The keys are their positions.
        self._may_call_functions = True

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._inputs = Inputs(args, kwargs)
        accesses = self._accesses = Accesses()
        self._state = CallState(
            self._fn, self._inputs.values, self._settings.preserve, accesses.note
        )
        arguments, ownership = self._inputs.take_arguments(), Ownership.from_now()
        recording = Recording(self._state.contexts.saved_tensor_hooks)
        result = self._state.run(lambda: self._call(args, kwargs, recording, self.unpack))
        accesses.finish(
            [one.original for one in arguments], changes_gradients=self._state.changes_gradients
        )
        self._may_call_functions = bool(recording.functions) or recording.has_loop
        if recording.has_loop:
            note_loop_in(self._fn)
        with modes.without_function_modes():
            alive, results = recording.alive(), _differentiable(result)
            self._keep(arguments, [saved.tensor for _, saved in alive], results)
            given = {one.address for one in self._arguments if not one.holds_the_memory}
            self._drop(recording, alive, ownership, accesses.outside - given, results)
        return result

    def _call(self, args: Any, kwargs: Any, run: Run, unpack: Callable[[Any], Tensor]) -> Any:
        hooks = run.pack, unpack
        if not self._may_call_functions:  # Compiled code saves its tensors through a Function too.
            return call_saving_alike(hooks, self._fn, args, kwargs, may_be_compiled=False)
        outer = next(reversed(function_calls.thread.callbacks), None)
        listeners: list[Listener] = [(function_calls, functools.partial(run.call_function, outer))]
        if isinstance(run, Refill):  # Dynamo guards on the global hook that the forward pass had.
            listeners.append((module_calls, lambda _: None))
        try:
            listen(listeners)
            return call_saving_alike(hooks, self._fn, args, kwargs, may_be_compiled=True)
        finally:
            stop_listening(listeners)

    def _keep(self, arguments: list[Argument], saved: list[Any], results: list[Tensor]) -> None:
        """Autograd forbids an update of a tensor that it has saved, so that one needs no copy."""

        def may_be_updated(argument: Argument, values: Tensor) -> bool:
            if argument.address is not None and argument.address in addresses:
                return False
            # A large constant is worth a copy only if a result may be added to it.
            is_constant = argument.is_leaf and nbytes([values]) > SMALL
            return not is_constant or any(result.shape == values.shape for result in results)

        addresses, tier = set(map(storage_address, saved)), open_tier(self._settings.offload)
        outer = None if self._state.contexts.saved_tensor_hooks else modes.saved_tensor_hooks()
        for argument in arguments:
            argument.is_rewound = argument.address in self._accesses.written
        self._arguments = [
            one.settle(tier, outer, may_be_updated=functools.partial(may_be_updated, one))
            if saved or outer
            else one
            for one in arguments
        ]
        tier.flush()

    def _drop(
        self,
        recording: Recording,
        alive: Sequence[tuple[int, Saved]],
        ownership: Ownership,
        outside: set[int | None],
        results: list[Tensor],
    ) -> None:
        """`outside` has the addresses of the storages that stay in memory in any case."""
        dropped: list[tuple[int, Saved, Tensor]] = []
        for position, saved in alive:
            tensor = saved.tensor
            assert tensor is not None
            if _is_made_inside(saved, tensor, ownership, outside):
                dropped.append((position, saved, tensor))
        self._count, self._results = len(recording.saved), []
        if dropped and self._settings.verify:
            # Any saved tensor may have been computed from uninitialised memory, and not all that a
            # custom Function saves can be compared. The results stand in for those.
            has_blanks = self._state.has_seen_blanks and bool(results)
            results = results if has_blanks or recording.functions else []
            compared = [] if has_blanks else dropped
            sketches = verification.sketches_of([*(entry[2] for entry in compared), *results])
            for (_, saved, _), sketch in zip(compared, sketches):
                saved.sketch = sketch
            self._results = list(zip([t.shape for t in results], sketches[len(compared) :]))
        for position, saved, _ in dropped:
            saved.drop()
            self._dropped[position] = weakref.ref(saved)
        if not dropped:
            self._forget_the_call()
        if recording.functions:
            returning_saved_originals(self, self._ignore)
        while recording.functions:
            node, named = recording.functions.pop()
            getters = {
                n: functools.partial(self.unpack, s) for n, s in named.items() if s.is_dropped
            }
            if getters and node() is not None:
                attributes.lend(node(), getters)  # type: ignore[arg-type]

    # A custom Function gets back the very tensors that it has saved, where those are alive.

    def identity(self, saved: Saved) -> Any:
        original = saved.original()
        return saved.identity if original is None else original

    def revive(self, saved: Saved, tensor: Tensor) -> Tensor:
        return tensor

    def _ignore(self, function: type, tensor: Tensor) -> None:
        pass

    # Backward.

    def unpack(self, saved: Saved) -> Tensor:
        if not saved.is_dropped:
            return saved.held()
        saved.check_version()
        with self._lock:
            backward = running_backward()
            with modes.without_function_modes():
                tensor = saved.survivor()
            if tensor is None:
                if saved.tensor is None:
                    call_as_a_forward_pass(functools.partial(self._replay, backward))
                tensor = saved.tensor
                assert tensor is not None
                self._verify(saved, backward)
                backward.note_unpacked(saved, tensor)
        return tensor

    def _verify(self, saved: Saved, backward: Backward) -> None:
        now, saved.replayed_sketch = saved.replayed_sketch, None
        if now is None or all(map(is_identical, saved.sketch, now)):
            return
        if not verification.may_be_uninitialised(saved, running_node()):
            backward.comparison.rounding = self._rounding
            dtype = saved.metadata[1]
            verification.compare(backward.comparison, saved.sketch, now, dtype, "saved tensor")

    def _replay(self, backward: Backward) -> None:
        for argument in self._arguments:
            argument.check_unchanged()
        self._accesses.check_weights()
        refill = Refill(self._state.contexts.saved_tensor_hooks, self._dropped)

        def call() -> None:
            # The function may keep a tensor of the replay, whose graph must not keep this region.
            result = self._call(args, kwargs, refill, _as_it_is)
            with modes.without_function_modes():
                self._take(refill, result, backward)

        with suspended(), sparing_the_callers_graph(self._accesses), scope.entered(_REPLAYING):
            args, kwargs = self._inputs.build([argument.get() for argument in self._arguments])
            try:
                self._state.replay(call)
            except Exception as error:
                if not isinstance(error, CheckpointError):
                    add_note(error, _ONLY_IN_A_REPLAY)
                raise
            finally:
                refill.end()

    def _take(self, refill: Refill, result: Any, backward: Backward) -> None:
        if refill.count != self._count:
            raise verification.graph_mismatch()
        pairs: list[tuple[Saved, Tensor]] = []
        for position, reference in self._dropped.items():
            if (saved := reference()) is not None:
                tensor = refill.held[position]
                if (tensor.shape, tensor.dtype, tensor.device) != saved.metadata:
                    raise verification.graph_mismatch()
                pairs.append((saved, tensor))
        if self._settings.verify:
            results = _differentiable(result) if self._results else []
            if [t.shape for t in results] != [shape for shape, _ in self._results]:
                raise verification.graph_mismatch()
            compared = [pair for pair in pairs if pair[0].sketch is not None]
            sketches = verification.sketches_of([*(tensor for _, tensor in compared), *results])
            self._rounding = self._state.contexts.rounding(has_convolution=True)
            backward.comparison.rounding = self._rounding
            for result, (_, then), now in zip(results, self._results, sketches[len(compared) :]):
                verification.compare(backward.comparison, then, now, result.dtype, "result")
            for (saved, _), sketch in zip(compared, sketches):
                saved.replayed_sketch = sketch
        for saved, tensor in pairs:
            saved.tensor = tensor
        backward.refilled.append((weakref.WeakMethod(self._retire), list(self._dropped.values())))

    def _retire(self) -> bool:
        """Lets go of the function, if the graph that a backward has left needs no more replays.

        The function may hold that part, say in a list of attention maps. If the graph went on
        holding the function, no collector could free the two.
        """
        with self._lock:
            alive = [saved for ref in self._dropped.values() if (saved := ref()) is not None]
            if any(saved.tensor is None for saved in alive):
                return False
            for saved in alive:
                saved.is_final = True
            self._forget_the_call()
        return True

    def _forget_the_call(self) -> None:
        self._fn = self._state = self._arguments = self._inputs = None  # type: ignore[assignment]


def _is_made_inside(
    saved: Saved, tensor: Tensor, ownership: Ownership, outside: set[int | None]
) -> bool:
    """A wrong answer costs memory or time, and no gradient."""
    if (original := saved.original()) is None:  # It is a result that only its node has held.
        return storage_address(tensor) not in outside
    if isinstance(base := base_of(original), nn.Parameter):
        return False
    is_new = is_plain(tensor) and storage_address(tensor) not in outside
    return is_new or ownership.owns(base.grad_fn)


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


def _differentiable(result: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(result) if tensor.grad_fn is not None]
