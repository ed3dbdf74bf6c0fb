"""What each of two ranks runs. A case takes a `scan` and its rank, and returns what it observed."""

import contextlib
import datetime
import functools
import os
import sys
import traceback

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import checkpointing

from ..oracle import plain_scan, seeded
from .models import WIDTH, Recurrent, blocked_scan, gradients, sequence

RANKS = 2
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@functools.cache
def mesh():
    return init_device_mesh("cpu", (RANKS,))


def whole(tensor):
    """A copy of all of `tensor`, with its placements if it has any."""
    if isinstance(tensor, DTensor):
        placed = {str(tensor.placements): None}
        return tensor.full_tensor().detach().clone(), placed
    return None if tensor is None else tensor.detach().clone()


def train(model, rank, steps=8, unsynchronised=None):
    """Every gradient of a few updates, and the last weights. Decay tells None from zero."""
    torch.manual_seed(rank + 1)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)
    seen = []
    for _ in range(3):
        optimiser.zero_grad()
        if unsynchronised is not None:
            with unsynchronised():
                model(sequence(steps)).backward()
        model(sequence(steps)).backward()
        seen.append({name: whole(grad) for name, grad in gradients(model).items()})
        optimiser.step()
    return seen, {name: whole(tensor) for name, tensor in model.state_dict().items()}


class Probed(Recurrent):
    """`probe` is captured by the loop, but reaches the loss only if `counts`."""

    def __init__(self, scan, counts):
        super().__init__(scan)
        self.counts = counts
        self.probe, self.spare = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 1)

    def step(self, h, x):
        h = self.cell(h, x)
        return h, self.probe(h)

    def forward(self, xs):
        h, ys = self.scan(self.step, torch.zeros_like(xs[0]), self.embed(xs))
        return self.head(h).square().mean() + (ys.square().mean() if self.counts else 0)


class Normalised(Recurrent):
    def __init__(self, scan):
        super().__init__(scan)
        self.norm = nn.BatchNorm1d(WIDTH, eps=0.1)

    def step(self, h, x):
        return super().step(h, self.norm(x))


class Gated(Recurrent):
    """Its body captures a weight, and a non-leaf that is computed from that weight."""

    def forward(self, xs):
        gate = self.cell.mix.bias.sigmoid()
        step = lambda h, x: self.step(h * gate, x)
        return self.scan(step, torch.zeros_like(xs[0]), self.embed(xs))[1].square().mean()


def ddp(scan, rank, make=Recurrent, **options):
    return train(DistributedDataParallel(make(scan), **options), rank)


def ddp_ignored(scan, rank, counts_on=(), **options):
    return ddp(scan, rank, functools.partial(Probed, counts=rank in counts_on), **options)


def ddp_no_sync(scan, rank):
    model = DistributedDataParallel(Recurrent(scan))
    return train(model, rank, unsynchronised=model.no_sync)


def ddp_lengths(scan, rank, **options):
    return train(DistributedDataParallel(Recurrent(scan), **options), rank, steps=2 + 9 * rank)


def ddp_reductions(scan, rank):
    def reduce(_, bucket):
        buckets.append(bucket.buffer().clone())
        work = dist.all_reduce(bucket.buffer().div_(RANKS), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    model, buckets = DistributedDataParallel(Recurrent(scan)), []
    model.register_comm_hook(None, reduce)
    # The order within a bucket follows the order in which gradients arrived.
    return train(model, rank), [bucket.sort().values for bucket in buckets]


class Outer(nn.Module):
    def __init__(self, *loops):
        super().__init__()
        self.front, self.loops = nn.Linear(WIDTH, WIDTH), nn.ModuleList(loops)

    def forward(self, xs):
        xs = self.front(xs)
        return sum(loop(xs) for loop in self.loops)


def shard(model, **options):
    """Each module that holds a loop is a unit, whose weights are freed until its backward."""
    for unit in (*model.loops, model):
        fully_shard(unit, mesh=mesh(), **options)
    return model


def fsdp_root(scan, rank):
    return train(fully_shard(Recurrent(scan), mesh=mesh()), rank)


def fsdp_units(scan, rank, make=Recurrent, steps=(8, 8), **options):
    return train(shard(Outer(make(scan), make(scan)), **options), rank, steps[rank])


def fsdp_accumulating(scan, rank):
    @contextlib.contextmanager
    def unsynchronised():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    model = shard(Outer(Recurrent(scan)))
    return train(model, rank, unsynchronised=unsynchronised)


def frozen(scan):
    model = Recurrent(scan)
    model.cell.requires_grad_(False)
    return model


def fsdp_region(scan, rank):
    """The usual activation checkpointing: the unit's forward is one region."""

    def make(_):
        model = Recurrent(plain_scan)
        if scan is not plain_scan:
            model.forward = checkpointing.checkpoint(model.forward)
        return model

    return fsdp_units(scan, rank, make)


def fsdp_cell(scan, rank):
    model = Recurrent(scan)
    fully_shard(model.cell, mesh=mesh())
    return train(fully_shard(model, mesh=mesh()), rank)


def dtensor_state(scan, rank, replicated=False, y=torch.square, **options):
    def step(h, x):
        return h @ weight + 0.3 * torch.tanh(h + x), y(h)

    weight = distribute_tensor(torch.linalg.qr(torch.randn(WIDTH, WIDTH))[0], mesh(), [Replicate()])
    init = distribute_tensor(
        torch.randn(2, WIDTH), mesh(), [Replicate() if replicated else Shard(0)]
    )
    xs = distribute_tensor(sequence(), mesh(), [Shard(1)])
    inputs = [tensor.requires_grad_() for tensor in (weight, init, xs)]
    h, ys = scan(step, init, xs, **options)
    (h.full_tensor().sin().sum() + ys.full_tensor().mean()).backward()
    # Placed otherwise from step to step, or as partial sums, the ys keep only their values.
    stacked = whole(ys) if y is torch.square and not replicated else whole(ys)[0]
    return [whole(h), stacked, *(whole(tensor.grad)[0] for tensor in inputs)]


def tensor_parallel(scan, rank):
    """The body communicates, so both ranks must replay the same steps in the same order."""
    cell = nn.Sequential(nn.Linear(WIDTH, 6), nn.Tanh(), nn.Linear(6, WIDTH))
    parallelize_module(cell, mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    init = torch.randn(2, WIDTH, requires_grad=True)
    h, ys = scan(lambda h, x: (h := cell(h + x), h.square()), init, sequence())
    (h.sin().sum() + ys.mean()).backward()
    return [h.detach() + 0, init.grad + 0, *(whole(weight.grad) for weight in cell.parameters())]


class Rematerialized(nn.Module):
    """Runs its model under `rematerialize`, unless `scan` is the plain one."""

    def __init__(self, scan, model):
        super().__init__()
        self.model, self.block_size = model, 0 if scan is plain_scan else 7

    def forward(self, xs):
        with checkpointing.rematerialize(block_size=self.block_size):
            return self.model(xs)


def rematerialized(scan, rank, wrap, inside=True, make=Normalised):
    if inside:
        return train(wrap(Rematerialized(scan, make(plain_scan))), rank)
    return train(Rematerialized(scan, wrap(make(plain_scan))), rank)


def shard_root(model):
    return fully_shard(model, mesh=mesh())


def stack(_):
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU()) for _ in range(4))
    return nn.Sequential(*layers, Total())


class Total(nn.Module):
    def forward(self, h):
        return h.square().sum()


def shard_layers(model, **options):
    for layer in model[:-1]:
        fully_shard(layer, mesh=mesh(), **options)
    return shard_root(model)


def with_a_collective(scan, rank):
    h = start = torch.randn(WIDTH, requires_grad=True)
    with checkpointing.rematerialize(block_size=0 if scan is plain_scan else 5):
        for _ in range(9):
            total = (h.detach() + rank).cos()
            dist.all_reduce(total)
            h = torch.sin(h + total)
    h.sum().backward()
    return start.grad


case = functools.partial
CASES = {
    "ddp": ddp,
    "ddp-bucket_view": case(ddp, gradient_as_bucket_view=True),
    "ddp-buffers": case(ddp, make=Normalised),
    "ddp-non_leaf": case(ddp, make=Gated),
    "ddp-reductions": ddp_reductions,
    "ddp-no_sync": ddp_no_sync,
    "ddp-static_graph": case(ddp, static_graph=True),
    "ddp-lengths": ddp_lengths,
    "ddp-lengths-static_graph": case(ddp_lengths, static_graph=True),
    "ddp-ignored-find_unused": case(ddp_ignored, find_unused_parameters=True),
    "ddp-ignored-on_one_rank": case(ddp_ignored, counts_on=[1], find_unused_parameters=True),
    "ddp-ignored-static_graph": case(ddp_ignored, static_graph=True),
    "fsdp-root": fsdp_root,
    "fsdp-units": fsdp_units,
    "fsdp-kept": case(fsdp_units, reshard_after_forward=False),
    "fsdp-lengths": case(fsdp_units, steps=(2, 11)),
    "fsdp-buffers": case(fsdp_units, make=Normalised),
    "fsdp-non_leaf": case(fsdp_units, make=Gated),
    "fsdp-frozen": case(fsdp_units, make=frozen),
    "fsdp-ignored": case(fsdp_units, make=case(Probed, counts=False)),
    "fsdp-accumulating": fsdp_accumulating,
    "fsdp-region": fsdp_region,
    "fsdp-float32": case(fsdp_units, mp_policy=MixedPrecisionPolicy(param_dtype=torch.float32)),
    "dtensor-sharded": dtensor_state,
    "dtensor-resharded": case(dtensor_state, replicated=True),
    "dtensor-partial_ys": case(dtensor_state, y=lambda h: h.square().sum()),
    "dtensor-mean_ys": case(dtensor_state, y=lambda h: h.square().mean()),
    "dtensor-disk": case(dtensor_state, offload="disk"),
    "dtensor-budget": case(dtensor_state, memory_budget="1MB"),
    "dtensor-parallel_cell": tensor_parallel,
    "sharded_cell": fsdp_cell,
    "rematerialize-in_ddp": case(rematerialized, wrap=DistributedDataParallel),
    "rematerialize-around_ddp": case(rematerialized, wrap=DistributedDataParallel, inside=False),
    "rematerialize-in_fsdp": case(rematerialized, wrap=shard_root),
    "rematerialize-around_fsdp": case(rematerialized, wrap=shard_root, inside=False),
    "rematerialize-layers_kept": case(
        rematerialized,
        wrap=case(shard_layers, reshard_after_forward=False),
        inside=False,
        make=stack,
    ),
    "rematerialize-collective": with_a_collective,
    "rematerialize-layers": case(rematerialized, wrap=shard_layers, inside=False, make=stack),
}


def observe(run, scan, rank):
    try:
        return seeded(lambda scan: run(scan, rank), scan)
    except Exception:
        return traceback.format_exc()


def main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    dist.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=RANKS,
        timeout=datetime.timedelta(seconds=60),
    )
    results = {
        name: [observe(run, scan, rank) for scan in (blocked_scan, plain_scan)]
        for name, run in CASES.items()
    }
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
