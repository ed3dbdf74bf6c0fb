"""A loop that saves no memory says so, and a message names the place."""

import copy
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from checkpointing import CheckpointError, gradient_checkpointing, scan
from tests.oracle import grads, leaf, matches, rotation


class Neuron(nn.Module):
    voltage = 0.0

    def forward(self, current):
        self.voltage = 0.9 * self.voltage + current
        return self.voltage.sin()


def test_hidden_state_is_named_in_the_forward_pass():
    net = nn.Sequential(nn.Linear(4, 4), Neuron())
    with pytest.warns(UserWarning, match=r"step 1 .* net\[1\]\.voltage.*rematerialize") as caught:
        out = gradient_checkpointing(leaf(4), lambda h: net(h), 20, 2)
    assert len(caught) == 1
    with pytest.raises(CheckpointError, match=r"net\[1\]\.voltage"):
        out.sum().backward()


def test_a_log_that_keeps_every_graph_is_named_once():
    w, log = rotation(), []
    body = lambda h: log.append(h.sum()) or torch.sin(h @ w)
    with pytest.warns(UserWarning, match="kept alive by log") as caught:
        gradient_checkpointing(leaf(4), body, 100, 4)
    assert len(caught) == 1


def test_under_a_budget_such_a_log_is_refused():
    w, log = rotation(64), []
    body = lambda h: log.append((h := torch.sin(h @ w)).sum()) or h
    with pytest.raises(CheckpointError, match=r"cannot be held.* log"):
        gradient_checkpointing(leaf(64, 64), body, 400, memory_budget="2 MiB")


def descending(holder, x):
    """A body that leaves the fast weights on `holder`, so that no result depends on them."""

    def body(count):
        (slope,) = torch.autograd.grad((x @ holder.w).sin().sum(), holder.w, create_graph=True)
        holder.w = holder.w - 0.1 * slope
        return count + 1

    return body


@pytest.mark.parametrize("steps", [20, 400])
def test_fast_weights_on_an_object_are_named_once(steps):
    holder = types.SimpleNamespace(w=rotation())
    with pytest.warns(UserWarning, match=r"kept alive by holder\.w.* Carry the weights") as caught:
        gradient_checkpointing(0, descending(holder, torch.randn(8, 4)), steps)
    assert len(caught) == 1


def test_layers_that_each_keep_a_computed_weight_are_no_cause_for_a_warning():
    def step(h, layer):
        layer.scaled = 2 * layer.weight
        return torch.sin(h @ layer.scaled), None

    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(20))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scan(lambda h, n: step(h, layers[n]), leaf(4), range(20))


def test_the_last_result_in_an_attribute_is_no_cause_for_a_warning():
    cell = nn.Linear(4, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        body = lambda h: setattr(cell, "last", cell(h).sin()) or cell.last + h
        gradient_checkpointing(leaf(4), body, 100, 4).sum().backward()
    assert cell.weight.grad is not None


@pytest.mark.host
def test_a_preallocated_output_in_the_state_is_named():
    def body(s):
        s["h"] = torch.sin(s["h"] + 1)
        s["out"][s["t"]] = s["h"]
        return {**s, "t": s["t"] + 1}

    state = {"t": 0, "h": leaf(512), "out": torch.zeros(400, 512)}
    with pytest.warns(UserWarning, match=r"saves no memory.* state\['out'\].* y of scan") as caught:
        gradient_checkpointing(state, body, 400)
    assert len(caught) == 1


def test_a_module_that_each_step_builds_around_fast_weights(schedule):
    def scenario(loop):
        start, x, alive = nn.Linear(4, 4), torch.randn(8, 4), weakref.WeakSet()

        def body(net):
            hidden = net(x).tanh()
            alive.add(hidden.untyped_storage())
            slopes = torch.autograd.grad(hidden.sum(), [net.weight, net.bias], create_graph=True)
            new = copy.copy(net)
            new._parameters = {"weight": net.weight - 0.1 * slopes[0], "bias": net.bias - slopes[1]}
            return new

        end = loop(start, body, 20)
        counts.append(len(alive))
        return grads(end(x).square().sum(), *start.parameters())

    counts = []
    matches(scenario, **schedule)
    assert "memory_budget" in schedule or counts[0] <= 3 < counts[1]


@pytest.mark.parametrize("detached", [False, True])
def test_a_y_that_is_a_slice_lets_go_of_the_rest(detached):
    alive, most = weakref.WeakSet(), []

    def step(h, _):
        wide = h.repeat(4096)
        alive.add(wide.untyped_storage())
        most.append(len(alive))
        return h.sin(), wide[:4].detach() if detached else wide[:4]

    h, ys = scan(step, leaf(4), length=60, block_size=30)
    (h.sum() + ys.sum()).backward()
    assert max(most) <= 2


def test_a_constant_array_in_the_state_is_stored_once():
    _, out = gradient_checkpointing((np.ones(20_000), leaf(4)), lambda s: (s[0], s[1].sin()), 9, 2)
    stored = out.grad_fn.result.checkpoints._at.values()
    arrays = [v for at in stored for v in at.structure.values() if isinstance(v, bytes) and v[999:]]
    assert len(arrays) == 5 and len(set(map(id, arrays))) == 1
