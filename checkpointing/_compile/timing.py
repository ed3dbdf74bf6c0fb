"""Times a program's kernels against its eager operators, once, and warns if they are slower."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import warn
from .._restore.generators import default_generators
from .._restore.savers import fork
from .._torch.modes import without_modes
from . import opaque
from .graphs import cotangents_of, joint_graph
from .kernels import on_compiler_thread
from .node import KernelCalls

_MOST_STEPS, _ROUNDS, _MARGIN = 16, 5, 1.1
_AUTOGRAD_SECONDS = 5e-5  # The eager operators are timed without autograd, which costs about this.


def warn_if_slower(calls: KernelCalls, inputs: Sequence[Tensor]) -> None:
    """Takes the first steps of those calls again, once a backward has been compiled for them."""
    (kernels, sizes, binding, _), program = calls, calls.kernels.program
    if (pattern := kernels.take_untimed()) is None:
        return
    count, first = min(sizes[0], _MOST_STEPS), len(program.carried)
    last, calls = first + len(program.xs), calls._replace(sizes=[count])
    operators = on_compiler_thread(lambda: joint_graph(program, as_eager=True)).forward
    savers = [*default_generators(), *binding.generators]
    with without_modes(), torch.no_grad(), fork(savers), opaque.calling(binding.opaques):
        carried, xs, shared = inputs[:first], inputs[first:last], inputs[last:]
        primals = [*carried, *(x[0] for x in xs), *(d.make() for d in binding.draws), *shared]
        ones = [entry.spec.empty().fill_(1) for entry in cotangents_of(program)]

        def compiled() -> None:
            results = calls.forward(
                [*carried, *(x[:count] for x in xs), *shared], saved := list[Any]()
            )
            grads = [torch.ones_like(t) if flag else None for t, flag in zip(results, pattern[0])]
            calls.backward(saved, grads, pattern[1])

        # The first round warms up. Other load on the machine can spoil one round, but hardly all.
        for number in range(_ROUNDS):
            fused = _seconds(compiled, inputs) / count
            copies = [t.clone() for t in carried] + primals[first:] + [t.clone() for t in ones]
            eager = _seconds(functools.partial(operators, *copies), inputs)
            if number and fused <= _MARGIN * eager + _AUTOGRAD_SECONDS:
                return
    warn(
        f"compile=True makes this loop slower: a step and its backward take {1000 * fused:.3g} ms "
        f"compiled, and {1000 * eager:.3g} ms eagerly. Use compile=False."
    )


def _seconds(work: Callable[[], object], inputs: Sequence[Tensor]) -> float:
    times = []
    for part in (lambda: None, work):
        part()
        for device in {tensor.device for tensor in inputs if not tensor.is_cpu}:
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter())
    return times[1] - times[0]
