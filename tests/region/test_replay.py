"""A region's replay finds what its forward pass found, leaves no trace, and is verified."""

import collections
import contextlib
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint as torch_checkpoint

from checkpointing import (
    CheckpointError,
    checkpoint,
    gradient_checkpointing,
    is_recomputing,
    scan,
    surrogate_loss,
)
from tests.oracle import grads, leaf, plain_scan, rotation
from tests.region.cases import agrees


def test_draws_buffers_modes_and_variables():
    def scenario(wrap):
        net, own = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), random.Random(1)
        h = x = leaf(8, 4)
        for gain in (1.0, 2.0):
            noisy = lambda h: F.dropout(net(h) * gain + own.random() + np.random.rand()).sin()
            h = wrap(noisy)(h)
        net.eval()
        seen = grads(h.sum(), x, *net.parameters())
        return seen, list(net.buffers()), torch.rand(1), own.random(), np.random.rand()

    agrees(scenario)


@pytest.mark.parametrize("way", ["twice", "inputs", "second", "batched", "inference"])
def test_every_kind_of_backward(way):
    def scenario(wrap):
        w, h = rotation(), leaf(4)
        for _ in range(3):
            h = wrap(lambda h: h + F.dropout((h @ w).sin(), 0.2).cos())(h)
        if way == "batched":
            return torch.autograd.grad(h, w, torch.eye(4), is_grads_batched=True)
        loss = h.square().sum()
        if way == "second":
            loss = torch.autograd.grad(loss, w, create_graph=True)[0].square().sum()
        elif way == "twice":
            loss.backward(retain_graph=True)
        with torch.inference_mode(way == "inference"):
            loss.backward(inputs=[w] if way == "inputs" else None)
        return w.grad

    agrees(scenario)


def test_a_surrogate_loss_is_added_once():
    def scenario(wrap):
        w = rotation()
        fn = lambda h: (surrogate_loss(lambda h: (h @ w).sin().sum(), h.sin()) @ w).sin()
        return grads(wrap(fn)(leaf(4)).sum(), w)

    agrees(scenario)


@pytest.mark.parametrize("outer", ["ours", "non-reentrant", "reentrant", "save_on_cpu", "lossy"])
def test_inside_other_hooks(outer):
    def scenario(wrap):
        w, x = rotation(), leaf(4)

        def stack(h):
            for _ in range(3):
                h = h + wrap(lambda h: ((h + 1).sin() @ w).sin())(h)
                h += wrap(lambda h: (h + 1).sin() @ w)(h)
            return h

        if outer.endswith("reentrant"):
            out = torch_checkpoint(stack, x, use_reentrant=outer == "reentrant")
        else:
            hooks = {
                "save_on_cpu": torch.autograd.graph.save_on_cpu,
                "lossy": lambda: torch.autograd.graph.saved_tensors_hooks(
                    lambda t: t.detach().half(), lambda t: t.double()
                ),
            }
            with hooks.get(outer, contextlib.nullcontext)():
                out = (wrap(stack) if outer == "ours" else stack)(x)
        return grads(out.sum(), x, w)

    agrees(scenario)


@pytest.mark.parametrize("options", [{}, {"checkpoints": 2}, {"memory_budget": "1GB"}], ids=str)
def test_a_loop_inside(options):
    def scenario(wrap):
        w, h = rotation(), leaf(9, 4)
        loop = plain_scan if wrap(abs) is abs else lambda *args: scan(*args, **options)

        def layer(xs):
            mixed = w * 1
            return loop(lambda h, x: (h := (h @ mixed + x).sin(), h), xs[0].cos(), xs.sin())[1]

        loss = wrap(layer)(wrap(layer)(h)).sum()
        loss.backward(retain_graph=True)
        return grads(loss, w, h)

    agrees(scenario)


class Keeping(torch.autograd.Function):
    """It keeps one tensor on `ctx`, and needs an attribute of a saved one."""

    @staticmethod
    def forward(ctx, h, weight):
        ctx.slope = h.cos()
        ctx.save_for_backward(weight)
        return h.sin() * weight.gain

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope * ctx.saved_tensors[0].gain, None


def test_a_custom_function_finds_all_that_it_has_kept():
    def scenario(wrap):
        x, weight = leaf(4), nn.Parameter(torch.ones(4))
        weight.gain = 2.0
        out = wrap(lambda h: Keeping.apply(Keeping.apply(h, weight), weight))(x)
        out.sum().backward(retain_graph=True)
        return grads(out.sum(), x)

    agrees(scenario)
    weight = nn.Parameter(torch.ones(4))
    weight.gain = 1.0
    assert not hasattr(checkpoint(lambda h: Keeping.apply(h, weight))(leaf(4)).grad_fn, "slope")


@pytest.mark.host
@pytest.mark.parametrize("layer", ["lstm", "attention", "ctc", "bag"])
def test_kernels_with_a_workspace(layer):
    def scenario(wrap):
        lstm, x = nn.LSTM(16, 16, 2).float(), leaf(9, 3, 16)
        labels, lengths = torch.randint(1, 9, (3, 4)), torch.tensor([2, 3, 4])
        fn = {
            "lstm": lambda h: lstm(h.float())[0],
            "attention": lambda h: F.scaled_dot_product_attention(*[h.sin()[None]] * 3),
            "ctc": lambda h: F.ctc_loss(h.log_softmax(2), labels, lengths + 4, lengths),
            "bag": lambda h: F.embedding_bag(labels - 1, h.sin()[:, 0], mode="max"),
        }[layer]
        out = wrap(fn)(x)
        litter = [torch.full((n,), 7e8) for n in (100, 400, 1600, 6400)]
        del litter
        return grads(out.sin().sum(), x)

    agrees(scenario, 1e-6)


@pytest.mark.host
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_and_compiled_code_save_the_same_in_both_passes():
    def scenario(wrap):
        source = (
            "def cell(h, w):\n  a = (h @ w).sigmoid() * h.tanh()\n  return a.relu() * a.exp()\n"
        )
        script, w = torch.jit.CompilationUnit(source).cell, rotation()
        torch.compiler.reset()
        compiled = torch.compile(lambda h: h.sin().sin() * len(h), backend="aot_eager")
        fn = wrap(lambda h: compiled(script(h, w)))
        return grads(sum(fn(leaf(rows, 4)).sum() for rows in (2, 3, 5)), w)

    agrees(scenario)


def test_a_buffer_that_is_only_partly_filled():
    def scenario(wrap):
        def fn(h):
            buffer = torch.empty(50, 4)
            buffer.data[5:] = random.SystemRandom().random()  # This stands for what was there.
            buffer[:5] = h
            return buffer.sin().sin()[:5]

        x = leaf(5, 4)
        return grads(wrap(fn)(x).sum(), x)

    agrees(scenario)


CHANGES = {
    "constant": lambda h, config: (h * config["number"]).sin(),
    "straight-through": lambda h, config: h.detach() + (config["number"] * h).sin() * 0,
    "graph": lambda h, config: h.exp().sin() if config["number"] == 1 else h.exp().sin().sin(),
    "mask": lambda h, config: h.masked_fill(h * 0 + config["number"] > 1, 0),
    "filled": lambda h, config: (
        (h * config["number"]).sin() * 0 + torch.empty(4, 9).normal_()[:, 0]
    ),
    "blank": lambda h, config: (h * config["number"]).sin() + 0 * len(torch.empty(99)),
    "function": lambda h, config: Keeping.apply(h * config["number"], config["weight"]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_reaches_a_saved_tensor_is_refused(change):
    config = {"number": 1, "weight": nn.Parameter(torch.ones(1))}
    config["weight"].gain = 1.0
    out = checkpoint(lambda h: CHANGES[change](h, config))(leaf(4)).sum()
    config["number"] = 2
    with pytest.raises(CheckpointError, match="gave a different"):
        out.backward()


def test_an_optimiser_step_before_backward_is_refused():
    bias = leaf(4)
    out = checkpoint(lambda h: (h + bias).sin(), verify=False)(leaf(4))
    bias.detach().add_(1e-12)
    with pytest.raises(CheckpointError, match="updated in place before backward"):
        out.sum().backward()


def test_an_error_in_a_replay_says_so_and_disturbs_nothing():
    norm = nn.BatchNorm1d(4)

    def fn(h):
        h = F.dropout(norm(h)).sin()
        if is_recomputing():
            raise KeyError
        return h

    out = checkpoint(fn)(leaf(3, 4))
    before = torch.get_rng_state(), norm.running_mean.clone()
    with pytest.raises(KeyError) as failure:
        out.sum().backward()
    assert "ran its function again" in failure.value.__notes__[0] and not is_recomputing()
    assert all(map(torch.equal, before, (torch.get_rng_state(), norm.running_mean)))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_weights_that_are_frozen_or_thawed_before_backward(is_frozen):
    def scenario(wrap):
        layer, x = nn.Linear(4, 4).requires_grad_(not is_frozen), leaf(4)
        loss = wrap(lambda h: layer(h.sin()).sin())(x).sum()
        layer.requires_grad_(is_frozen)
        return grads(loss, x), layer.weight.requires_grad

    agrees(scenario)


def test_a_backward_inside_adds_to_a_gradient_once():
    def scenario(wrap):
        probe, x = nn.Sequential(nn.Linear(4, 1)), leaf(4)
        fn = lambda h: probe(h.detach()).sum().backward() or h.sin().sin()
        return grads(wrap(fn)(x).sum(), x, *probe.parameters())

    agrees(scenario)


@pytest.mark.host
@pytest.mark.parametrize("way", ["region", "loop"])
def test_what_another_thread_adds_to_a_gradient_stays(way):
    w, x = leaf(4), leaf(4)

    def fn(h):
        h = (h.sin() * w).sin()
        thread = threading.Thread(target=pending.pop().backward)
        thread.start()
        thread.join()
        return h

    pending = collections.deque([w.sum(), w.sum()] * 200)
    out = checkpoint(fn)(x) if way == "region" else gradient_checkpointing(x, fn, 1)
    torch.autograd.grad(out.sum(), x)
    assert w.grad.tolist() == [2] * 4


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.randn(4, 4)), 0.5

    def forward(self, h):
        return torch.sin(h @ self.weight * self.gain)


@pytest.mark.parametrize("make", [Scaled, lambda: nn.Linear(4, 4)])
def test_a_module_that_borrows_weights_before_it_uses_its_own(make):
    def scenario(wrap):
        far, other, x = [[make()]] * 300, make(), leaf(4)

        def both(h):
            h = torch.func.functional_call(far[0][0], dict(other.named_parameters()), h).sin()
            return far[0][0](h).sin()

        return grads(wrap(both)(x).sum(), x, far[0][0].weight, other.weight)

    agrees(scenario)


def test_a_layer_that_is_replaced_and_a_number_that_is_changed_before_backward():
    def scenario(wrap):
        net, x = nn.Sequential(first := Scaled(), Scaled()), leaf(4)
        loss = wrap(net.forward)(x).sum()
        net[0], net[1].gain = (newer := Scaled()), 2.0
        return grads(loss, x, first.weight), net[0] is newer, net[1].gain

    agrees(scenario)


@pytest.mark.host
def test_a_replay_compiles_nothing_and_finds_each_calls_own_graph():
    def scenario(wrap):
        def backend(graph, inputs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        torch.compiler.reset()
        layer, graphs, state = nn.Linear(4, 4), [], (1.0, leaf(4))
        step = torch.compile(lambda t, h: (t * 0.9, layer(h).sin() * t), backend=backend)
        for _ in range(3):
            state = wrap(step)(*state)
        count = len(graphs)
        gradient = grads(state[1].sum(), layer.weight)
        assert len(graphs) == count
        return gradient

    agrees(scenario)


@pytest.mark.host
def test_compiled_code_that_runs_another_graph_in_the_replay_is_refused_with_the_remedy():
    def cell(h):
        log.append(h.detach())
        return torch.sin(h @ w).cos()

    torch.compiler.reset()
    log, w = [], leaf(4, 4)
    with torch._dynamo.config.patch(recompile_limit=1):
        loss = checkpoint(torch.compile(cell, backend="aot_eager"))(torch.ones(4)).sum()
        with pytest.raises(CheckpointError, match="Move that out of the compiled code"):
            loss.backward()
    assert w.grad is None
