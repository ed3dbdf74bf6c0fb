"""`rematerialize(module)`, the bare decorator, and regions that follow one another."""

import copy
import inspect
import pickle
import pickletools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.measure import tensor_peak_of
from checkpointing import rematerialize
from tests.oracle import assert_same

pytestmark = pytest.mark.host


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 512, bias=False), nn.Linear(512, 64, bias=False)

    def forward(self, h, scale=0.1):
        return h + scale * self.down(self.up(h.sin()).sin().tanh().exp())


def model():
    torch.manual_seed(0)
    return nn.Sequential(*(Layer() for _ in range(24)))


def observe(net, call=None):
    for weight in net.parameters():
        weight.grad = torch.zeros_like(weight)
    x = torch.linspace(-1, 1, 128 * 64).view(128, 64)
    peak = tensor_peak_of(lambda: (call or net)(x).square().mean().backward(), "cpu")
    return [weight.grad for weight in net.parameters()], peak


def assert_saves(net, call=None, share=0.3):
    (expected, plain), (actual, peak) = observe(model()), observe(net, call)
    assert_same(actual, expected)
    assert peak < share * plain


def test_a_module_is_changed_in_place_and_looks_the_same():
    net, layer = model(), Layer()
    assert rematerialize(net) is net and type(net) is nn.Sequential
    assert net.state_dict().keys() == model().state_dict().keys()
    assert inspect.signature(rematerialize(layer).forward) == inspect.signature(Layer().forward)
    assert_saves(net)
    assert_saves(net, net.forward)


def test_the_latest_options_hold():
    net = rematerialize(rematerialize(model(), block_size=0), memory_budget="50%")
    assert 0.3 < observe(net)[1] / observe(model())[1] < 0.55
    assert_saves(rematerialize(memory_budget="20%")(net))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_is_a_region_of_its_own_weights(clone):
    original = model()
    rematerialize(original, keep=original[0])
    assert_saves(clone(clone(original)))
    assert all(weight.grad is None for weight in original.parameters())


def test_a_saved_model_names_only_the_public_function():
    names = {item for _, item, _ in pickletools.genops(pickle.dumps(rematerialize(Layer())))}
    assert [name for name in names if "checkpointing" in str(name)] == ["checkpointing"]


@pytest.mark.parametrize("first", [lambda net: net, copy.copy, copy.deepcopy], ids=range(3))
@pytest.mark.parametrize("clone", [copy.copy, lambda net: net._replicate_for_data_parallel()])
def test_a_shallow_copy_is_a_region_of_its_own_attributes(clone, first):
    original, x = first(rematerialize(nn.Threshold(0.0, 1.0))), -torch.ones(2)
    other = clone(original)
    other.value = 2.0
    assert not inspect.ismethod(other.forward)
    assert (original(x).tolist(), other(x).tolist()) == ([1, 1], [2, 2])


def test_block_size_zero_undoes_it():
    layer, x = rematerialize(Layer()), torch.ones(2, 64)
    with pytest.raises(AttributeError, match="block_size=0"):
        torch.jit.script(layer)
    assert "forward" not in vars(rematerialize(layer, block_size=0))
    assert_same(layer(x), Layer.forward(layer, x))
    layer.forward = assigned = lambda h: h
    assert rematerialize(rematerialize(layer), block_size=0).forward is assigned


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_it_can_be_exported(strict):
    layer, x = rematerialize(Layer()), torch.ones(2, 64)
    assert_same(torch.export.export(layer, (x,), strict=strict).module()(x), layer(x))


@pytest.mark.slow
def test_torch_compile_reaches_the_module_and_says_why_it_takes_two_graphs():
    graphs, x = [], torch.ones(2, 64)
    net = rematerialize(nn.Sequential(Layer(), Layer()))
    torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert len(graphs) == 1
    torch.compiler.reset()
    with pytest.raises(Exception, match="compile the layers inside it"):
        torch.compile(net, backend="eager", fullgraph=True)(x)


def test_the_bare_decorator():
    net = model()

    @rematerialize
    def call(x):
        return net(x)

    assert_saves(net, call)


@pytest.mark.parametrize("target", ["2GB", Layer])
def test_anything_else_is_named(target):
    with pytest.raises(TypeError, match="a function or a module"):
        rematerialize(target)


def test_a_region_on_each_layer_takes_about_as_much_as_a_checkpoint_on_each():
    net = model()

    def by_hand(h):
        for layer in net:
            h = checkpoint(layer, h, use_reentrant=False)
        return h

    _, peer = observe(net, by_hand)
    rematerialize(nn.ModuleList(net))
    assert_saves(net, share=2 * peer / observe(model())[1])
