"""Contexts, hooks and writes that a replay must find as the forward pass did, or not repeat."""

import contextvars
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from checkpointing import checkpoint, gradient_checkpointing, is_recomputing
from tests.oracle import assert_same, grads, leaf, matches, plain_loop, rotation, seeded

GAIN = contextvars.ContextVar("gain", default=1.0)
TEMPERATURE = 2.0


class Clipped(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        return out.detach() + 0.5 * (out - out.detach()) if func is torch.sin else out


class Gain:
    def __enter__(self):
        self.token = GAIN.set(0.5)

    def __exit__(self, *_):
        GAIN.reset(self.token)


CONTEXTS = {
    "function mode": Clipped,
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "context variable": Gain,
    "global hook": lambda: nn.modules.module.register_module_forward_hook(lambda m, a, o: o / 2),
    "lossy saved tensors": lambda: torch.autograd.graph.saved_tensors_hooks(
        lambda t: (t.detach().half(), t.dtype), lambda packed: packed[0].to(packed[1])
    ),
}


@pytest.mark.parametrize("name", CONTEXTS)
def test_a_context_that_has_ended_by_backward(name, schedule):
    def scenario(loop):
        cell = nn.Linear(4, 4)

        def body(h):
            attended = F.scaled_dot_product_attention(h, h, cell(h))
            return h + GAIN.get() * torch.sin(attended)

        with CONTEXTS[name]():
            out = loop(leaf(1, 1, 3, 4), body, 7)
        return grads(out.sum(), cell.weight), GAIN.get()

    matches(scenario, **schedule)


def test_a_global_that_is_rebound_before_backward(monkeypatch):
    def scenario(loop):
        w = rotation()
        monkeypatch.setitem(globals(), "TEMPERATURE", 2.0)
        out = loop(leaf(4), lambda h: torch.sin(h @ w / TEMPERATURE), 7)
        monkeypatch.setitem(globals(), "TEMPERATURE", 0.5)
        return grads(out.sum(), w), TEMPERATURE

    matches(scenario)


def test_weight_dropout_that_is_cached(schedule):
    def scenario(loop):
        cell = parametrize.register_parametrization(nn.Linear(4, 4), "weight", nn.Dropout(0.3))
        with parametrize.cached():
            out = loop(leaf(4), lambda h: h + F.dropout(torch.sin(cell(h)), 0.1), 9)
        return grads(out.sum(), *cell.parameters()), torch.rand(2)

    matches(scenario, **schedule)


def test_a_removed_hook_collects_nothing_more(schedule):
    def scenario(loop):
        cell, features = nn.Linear(4, 4), []
        with cell.register_forward_hook(lambda _, args, out: features.append(out.detach())):
            out = loop(leaf(4), lambda h: torch.sin(cell(h)), 7)
        return grads(out.sum(), cell.weight), features, len(cell._forward_hooks)

    matches(scenario, **schedule)


class Quantiser(nn.Module):
    """Its codebook is too large to be copied without a reason."""

    def __init__(self, kind, first_write):
        super().__init__()
        self.kind, self.first_write, self.calls = kind, first_write, 0
        codes = torch.randn(4096, 4)
        if kind == "buffer":
            self.register_buffer("codes", codes)
        else:
            self.codes = nn.Parameter(codes, requires_grad=False) if kind == "frozen" else codes

    def forward(self, h):
        self.calls += 1
        rate = 0.1 * (self.calls >= self.first_write)
        self.codes.data.lerp_(h.detach().expand_as(self.codes), rate)
        return torch.sin(h + self.codes[self.calls])


@pytest.mark.parametrize("first_write", [1, 5])
@pytest.mark.parametrize("kind", ["buffer", "frozen", "attribute"])
def test_a_large_codebook(kind, first_write, schedule):
    def scenario(loop):
        cell, h = Quantiser(kind, first_write), leaf(4)
        return grads(loop(h, cell, 9).sum(), h), cell.codes

    matches(scenario, **schedule)


def test_a_silent_write_to_a_tensor_too_large_to_copy_happens_once():
    def scenario(loop):
        h, total = leaf(4), torch.zeros(20_000)
        body = lambda h: (total.data.add_(1), h.repeat(99).sin().view(99, 4).mean(0))[1]
        return grads(loop(h, body, 200).sum(), h), total

    matches(scenario, memory_budget="1 MB")


def test_lazy_modules_with_dropout_and_statistics(schedule):
    def scenario(loop):
        net = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Dropout(0.2))
        out = loop(leaf(5, 4), lambda h: h + torch.sin(net(h)), 7)
        return grads(out.sum(), *net.parameters()), list(net.buffers()), torch.rand(2)

    matches(scenario, **schedule)


def test_a_stateful_module_for_each_step(schedule):
    def scenario(loop):
        layers = [nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.1)) for _ in range(40)]
        _, out = loop(
            (0, leaf(6, 4)), lambda s: (s[0] + 1, s[1] + 0.1 * layers[s[0] % 40](s[1])), 90
        )
        net = nn.ModuleList(layers).eval()
        return grads(out.sin().sum(), *net.parameters()), list(net.buffers())

    matches(scenario, **schedule)


class Counter:
    def __init__(self):
        self.weight, self.calls, self.last = rotation(), 0, None

    @checkpoint
    def run(self, h):
        h = torch.sin(h @ self.weight)
        if not is_recomputing():
            self.calls, self.last = self.calls + 1, h.detach()
        return h


def test_a_guarded_side_effect_on_self():
    counter, h = Counter(), leaf(4)
    weight, out = counter.weight, counter.run(counter.run(h))
    assert counter.weight is weight
    plain = torch.sin(torch.sin(h @ weight) @ weight)
    assert_same(*(torch.autograd.grad(end.sum(), weight) for end in (out, plain)))
    assert counter.calls == 2 and torch.equal(counter.last, plain)


def test_a_decorated_function_is_pickled_by_its_name():
    assert pickle.loads(pickle.dumps(Counter.run)) is Counter.run


def test_the_history_of_a_state_that_a_later_step_detaches_is_not_entered():
    w, h = rotation(), torch.ones(4)
    body = lambda s: (s[0] + 1, torch.sin((s[1].detach() if s[0] == 5 else s[1]) @ w))
    for _ in range(2):
        _, h = gradient_checkpointing((0, h.tanh()), body, 12, 3)
        h.sum().backward()
    assert w.grad.abs().sum() > 0


def test_a_hook_that_the_body_adds_and_removes(schedule):
    def scenario(loop):
        net = nn.Sequential(nn.Linear(4, 4))
        halve = lambda _, args, out: out.detach() + 0.5 * (out - out.detach())

        def body(h):
            with net[0].register_forward_hook(halve):
                return h + torch.sin(net(h))

        return grads(loop(leaf(4), body, 7).sum(), net[0].weight)

    matches(scenario, **schedule)


class Handmade(nn.Module):
    """Makes a weight, a buffer and an attribute in its first call, and updates the last two."""

    def __init__(self):
        super().__init__()
        self.register_parameter("weight", None)
        self.total = None

    def forward(self, h):
        if self.weight is None:
            self.weight = nn.Parameter(torch.full((4,), 0.9))
        if not hasattr(self, "mean"):
            self.register_buffer("mean", torch.zeros(4))
        if self.total is None:
            self.total = torch.zeros(4)
        self.mean.lerp_(h.detach(), 0.1)
        return torch.sin(h * self.weight + self.mean + self.total.add_(0.1))


def test_parts_that_a_module_makes_in_its_first_call(schedule):
    def scenario(loop):
        cell = Handmade()
        return grads(loop(leaf(4), cell, 7).sum(), cell.weight), cell.mean, cell.total

    matches(scenario, **schedule)


def test_a_body_that_unfreezes_a_weight(schedule):
    def scenario(loop):
        w = leaf(4)
        body = lambda s: (s[0] + 1, torch.sin(s[1] + w.requires_grad_(s[0] >= 5)))
        return grads(loop((0, leaf(4)), body, 9)[1].sum(), w), w.requires_grad

    matches(scenario, **schedule)


def test_borrowed_buffers_stay_apart_from_the_modules_own(schedule):
    def scenario(loop):
        net, h = nn.Sequential(nn.BatchNorm1d(4)), leaf(5, 4)
        borrowed = {name: buffer.clone() for name, buffer in net.named_buffers()}
        body = lambda h: h + net(torch.func.functional_call(net, borrowed, h).sin())
        return grads(loop(h, body, 7).square().sum(), h), borrowed, list(net.buffers())

    matches(scenario, **schedule)


class Deferred(nn.Module):
    """It makes its layer in its first call."""

    def __init__(self, config):
        super().__init__()
        self.config, self.layer = config, None

    def forward(self, h):
        if self.layer is None:
            self.layer = nn.Linear(4, 4)
        return self.layer(h).sin()


@pytest.mark.parametrize("config", [None, {"width": 4}])
@pytest.mark.parametrize("way", ["loop", "region"])
def test_a_layer_that_the_first_call_makes_keeps_its_place_and_its_gradient(way, config):
    def scenario(loop):
        net, h = Deferred(config), leaf(4)
        if way == "loop":
            h = loop(h, net, 20)
        else:
            h = (checkpoint(net) if loop is gradient_checkpointing else net)(h)
        made = net.layer
        h.sum().backward()
        assert net.layer is made
        return made.weight.grad

    assert_same(seeded(scenario, gradient_checkpointing), seeded(scenario, plain_loop))


@pytest.mark.host
def test_a_pack_hook_that_keeps_the_tensor_itself_leaks_no_graph():
    def body(h):
        h = torch.tanh(h @ w)
        storages.append(weakref.ref(h.untyped_storage()))
        return h

    w, storages = rotation(), []
    with torch.autograd.graph.save_on_cpu():
        gradient_checkpointing(leaf(4), body, 40).sum().backward()
    gc.collect()
    assert len(storages) > 40 and not any(storage() is not None for storage in storages)
