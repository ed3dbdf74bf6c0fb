"""What two ranks run to show that `rematerialize` saves memory in a sharded model."""

import contextlib
import datetime
import os
import traceback
import warnings

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from benchmarks.measure import peak_bytes_in
from checkpointing import checkpoint, rematerialize

from ..tape.test_sharding import Product
from .ranks import LOOPBACK, RANKS, mesh, whole

WIDTH = 64


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(WIDTH, 8 * WIDTH), nn.Linear(8 * WIDTH, WIDTH)

    def forward(self, h):
        return h + 0.3 * self.drop(self.down(nn.functional.gelu(self.up(self.norm(h)))))


class Reducing(Layer):
    def forward(self, h):
        total = collectives.all_reduce(h.detach().mean(0), "sum", dist.group.WORLD)
        return super().forward(h) + 0.1 * total


class Checkpointed(Reducing):
    def forward(self, h):
        return checkpoint(super().forward)(h)


class Gathering(nn.Module):
    """Its hooks gather a frozen weight into new memory, and take that away again."""

    def __init__(self):
        super().__init__()
        self.shard = torch.randn(8 * WIDTH, WIDTH).chunk(RANKS)[dist.get_rank()] / 16
        self.weight, self.norm = nn.Parameter(torch.empty(0), False), nn.LayerNorm(WIDTH)
        self.register_forward_pre_hook(self.gather)
        self.register_forward_hook(self.release)
        self.register_full_backward_pre_hook(self.gather)
        self.register_full_backward_hook(self.release)

    def gather(self, *_):
        self.weight.data = torch.empty(8 * WIDTH, WIDTH)
        dist.all_gather(list(self.weight.data.chunk(RANKS)), self.shard)

    def release(self, *_):
        self.weight.data = torch.empty(0)

    def forward(self, h):
        return h + Product.apply(self.norm(h).repeat(1, 8).sin().exp(), self.weight).sin()


def sharded(model, *, each=lambda layer: None, **options):
    for layer in model:
        each(layer)
        fully_shard(layer, mesh=mesh(), **options)
    return fully_shard(model, mesh=mesh(), **options)


def parallel(model, **options):
    for layer in model:
        plan = {"up": ColwiseParallel(**options), "down": RowwiseParallel()}
        parallelize_module(layer, mesh(), plan)
    return model


def freeze(layer):
    layer.up.requires_grad_(False)
    layer.down.requires_grad_(False)


def compile_forward(layer):
    layer.forward = torch.compile(layer.forward)


def checkpoint_forward(layer):
    layer.forward = checkpoint(layer.forward)


def compiled(model):
    model.apply(lambda module: isinstance(module, Layer) and compile_forward(module))
    return model


# For each: the layer, what wraps the model, whether ranks have their own lengths, and the budget.
CASES = {
    "fsdp": (Layer, sharded, True, None),
    "fsdp-budget": (Layer, sharded, True, "30%"),
    "fsdp-root_too": (Layer, lambda m: sharded(m, reshard_after_forward=True), True, None),
    "fsdp-frozen": (Layer, lambda m: sharded(m, each=freeze), True, None),
    "fsdp-nested": (
        Layer,
        lambda m: sharded(m, each=lambda x: fully_shard(x.down, mesh=mesh())),
        True,
        None,
    ),
    "fsdp-float32": (
        Layer,
        lambda m: sharded(m, mp_policy=MixedPrecisionPolicy(torch.float32)),
        True,
        None,
    ),
    "fsdp-compiled": (Layer, lambda m: sharded(compiled(m)), True, None),
    "parallel": (Layer, parallel, False, None),
    "parallel-dtensors": (Layer, lambda m: parallel(m, use_local_output=False), False, None),
    "ddp": (Layer, DistributedDataParallel, True, None),
    "hooks": (Gathering, lambda model: model, True, None),
    "collective": (Reducing, lambda model: model, True, None),
    "kept-compiled": (Reducing, compiled, True, None),
    "kept-checkpoint": (Checkpointed, lambda model: model, True, None),
    "kept-fsdp_and_checkpoint": (Layer, lambda m: sharded(m, each=checkpoint_forward), True, None),
}


def observe(name, rank, is_plain):
    """Returns the gradients and the collectives of two steps, and the higher of their peaks."""
    kind, wrap, has_own_length, budget = CASES[name]
    torch.manual_seed(0)
    model = wrap(nn.Sequential(*(kind() for _ in range(24))))
    x, found, peaks = torch.randn(256 + 128 * rank * has_own_length, WIDTH), [], []
    for _ in range(2 + ("compiled" in name)):
        profile = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
        profile._parse_kineto_results = lambda *_: []
        with profile:
            with contextlib.nullcontext() if is_plain else rematerialize(memory_budget=budget):
                loss = model(x.requires_grad_()).square().mean()
            loss.backward()
        peaks.append(peak_bytes_in(profile))
        events = profile.kineto_results.events()
        gradients = [whole(weight.grad) for weight in model.parameters()]
        found.append((gradients, sum(event.name().startswith("c10d::") for event in events)))
    return found[-2:], max(peaks[-2:])


def attempt(*arguments):
    try:
        return observe(*arguments)
    except Exception:
        return traceback.format_exc()


def main(rank, folder, names):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    store, timeout = (folder / "store").as_uri(), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS, timeout=timeout)
    results = {}
    for name in names:
        warnings.filterwarnings("ignore" if "kept" in name else "error", "rematerialize")
        results[name] = [attempt(name, rank, is_plain) for is_plain in (False, True)]
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
