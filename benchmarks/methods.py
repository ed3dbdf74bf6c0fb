"""The ways to take a workload's gradients. Each is set up once and then called many times."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import checkpointing

from .workloads import Workload

Scan = Callable[[Any, Any, Tensor], tuple[Any, Tensor]]
Job = Callable[[], Sequence[Tensor]]

LABELS = {
    "plain": "Plain loop",
    "rematerialize": "`rematerialize`",
    "scan": "`scan`",
    "static": "`scan(static=True)`",
    "compiled": "`scan(compile=True)`",
    "reentrant": "`torch.utils.checkpoint`, reentrant",
    "non-reentrant": "`torch.utils.checkpoint`, non-reentrant",
    "torch.compile": "`torch.compile(step)` in a plain loop",
    "equinox": "Equinox's checkpointed scan",
}


def plain_scan(step: Any, carry: Any, xs: Tensor) -> tuple[Any, Tensor]:
    ys = []
    for x in xs.unbind():
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def torch_checkpoint(
    step: Any, carry: Any, xs: Tensor, *, reentrant: bool, block_size: int | None = None
) -> tuple[Any, Tensor]:
    def block(_: Tensor, window: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        state, ys = plain_scan(step, state, window)
        return *state, ys

    # Without an input that requires grad, the reentrant form silently trains nothing.
    anchor, ys = torch.zeros((), requires_grad=True), []
    for window in xs.split(block_size or round(math.sqrt(len(xs)))):
        *carry, y = checkpoint(block, anchor, window, *carry, use_reentrant=reentrant)
        ys.append(y)
    return carry, torch.cat(ys)


def gradients(scan: Scan, workload: Workload) -> list[Tensor]:
    for leaf in (*workload.params, *workload.init):
        if isinstance(leaf, Tensor):
            leaf.grad = None
    workload.loss(*scan(workload.step, workload.init, workload.xs)).backward()
    return [parameter.grad for parameter in workload.params]


def hessian_vector_product(scan: Scan, workload: Workload) -> Sequence[Tensor]:
    loss = workload.loss(*scan(workload.step, workload.init, workload.xs))
    first = torch.autograd.grad(loss, workload.params, create_graph=True)
    return torch.autograd.grad(first, workload.params, [torch.ones_like(g) for g in first])


def job(method: str, name: str, workload: Workload, *, order: int = 1, **options: Any) -> Job:
    if method == "equinox":
        from .equinox_peer import equinox_job

        return equinox_job(name, workload)
    if method == "torch.compile":
        step = torch.compile(workload.step)
        return functools.partial(gradients, lambda _, c, xs: plain_scan(step, c, xs), workload)
    scans: dict[str, Scan] = {
        "plain": plain_scan,
        "reentrant": functools.partial(torch_checkpoint, reentrant=True, **options),
        "non-reentrant": functools.partial(torch_checkpoint, reentrant=False, **options),
        "rematerialize": checkpointing.rematerialize()(plain_scan),
        "scan": functools.partial(checkpointing.scan, **options),
        "static": functools.partial(checkpointing.scan, static=True, **options),
        "compiled": functools.partial(checkpointing.scan, compile=True, **options),
    }
    derivative = gradients if order == 1 else hessian_vector_product
    return functools.partial(derivative, scans[method], workload)
