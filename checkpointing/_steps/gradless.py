"""Steady eager steps, which skip building the graphs that nobody reverses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._internals.graph import next_node_number
from .._state import Nest, flatten
from .._storage import duplicate
from .eager import EagerSteps
from .purity import PythonWatch, Untraceable, check_unchanged
from .trace import Ref, Trace, aten, map_nested


class Gradless:
    record = None

    def __init__(
        self, eager: EagerSteps, state: Nest, xs: Sequence[Tensor], step: int, watch: PythonWatch
    ) -> None:
        """Rehearses a step with grad and without. The two must perform the same operations."""
        self._eager, xs = eager, [eager.axis.split(x)[0] for x in xs]
        before = watch.snapshot()
        try:
            with_grad, first_node = self._rehearse(state, xs, step, True), next_node_number()
            same = with_grad == self._rehearse(state, xs, step, False)
        except Exception as error:  # the real step is yet to run, and raises it again if it must
            raise Untraceable("needs grad, or reads a tensor's value") from error
        check_unchanged(before, watch.snapshot())
        if not same:
            raise Untraceable("computes something else without grad")
        # Inference mode is quicker still, but a body cannot turn grad back on inside it.
        self._mode = torch.inference_mode if next_node_number() == first_node else torch.no_grad

    def _rehearse(self, state: Nest, xs: Sequence[Tensor], step: int, grad: bool) -> object:
        inputs = [
            t.detach().requires_grad_(grad and t.requires_grad) for t in (*state.tensors, *xs)
        ]
        trace, count = Trace(), len(state.tensors)
        refs = [trace.ref(tensor) for tensor in inputs]
        # Without grad it runs as a skim will: a function mode turns off some modules' fast paths.
        with trace.rehearsing(guarded=grad), torch.set_grad_enabled(grad):
            carry, ys = self._eager.call(
                state.structure.build(inputs[:count]), inputs[count:], step
            )
            results = [trace.ref(tensor) for tensor in (*flatten(carry).tensors, *ys)]
        if any(ref in refs or trace.outside[ref].requires_grad for ref in trace.written):
            raise Untraceable("updates its state in place")
        # Autograd adds calls of `detach`, so number the tensors by the other calls.
        names: dict[object, object] = {ref: ("given", i) for i, ref in enumerate(refs)}
        names.update({ref: id(t) for ref, t in trace.outside.items() if ref not in names})
        names.update({draw.ref: ("drawn", i) for i, draw in enumerate(trace.draws)})
        listing: list[object] = []

        def rename(item: object) -> object:
            return names[item] if isinstance(item, Ref) else item

        for op, args, kwargs, made in trace.calls:
            if op is aten.detach.default:
                names[made[0]] = names[args[0]]
            else:
                listing.append((op, repr(map_nested(rename, (args, kwargs)))))
                names.update({ref: (len(listing), i) for i, ref in enumerate(made)})
        return listing, [names[ref] for ref in results]

    def skim(
        self, state: Nest, xs: Sequence[Tensor], start: int, stop: int
    ) -> tuple[list[Tensor], list[Tensor]]:
        inputs = [tensor.detach() for tensor in state.tensors]
        with self._mode():
            carry, ys = self._eager.run(
                state.with_tensors(inputs), [x.detach() for x in xs], start, stop, steady=True
            )
        # What came through untouched goes back as the tensor that it was, the rest as normal ones.
        outputs = zip(flatten(carry).tensors, inputs, state.tensors)
        return [given if new is old else duplicate(new.detach()) for new, old, given in outputs], ys
