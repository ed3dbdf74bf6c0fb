"""`checkpoint(module)` is the module, and a region works under `torch.compile`."""

import copy
import inspect
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from checkpointing import checkpoint, is_recomputing
from tests.oracle import assert_same, grads, leaf
from tests.region.cases import agrees

REPLAYS = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.norm = nn.Parameter(torch.ones(4)), nn.BatchNorm1d(4)
        self.register_buffer("shift", torch.ones(4))

    def forward(self, h, scale=1.0):
        if not torch.compiler.is_compiling() and is_recomputing():
            REPLAYS.append(self)
        return (nn.functional.dropout(self.norm(h), 0.2, self.training) * self.gain).sin() * scale


def replays(module):
    REPLAYS.clear()
    module(leaf(3, 4)).sum().backward()
    return len(REPLAYS)


def test_it_trains_and_is_saved_as_the_module_is():
    def scenario(wrap):
        model = nn.Sequential(wrap(Block()), wrap(Block()))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            model(leaf(8, 4)).sum().backward()
            optimizer.step()
        return model.state_dict(), model.eval()(leaf(8, 4))

    agrees(scenario)


def test_the_original_runs_plainly_and_shares_everything():
    block = Block()
    view = checkpoint(block)
    assert (replays(block), replays(view), replays(view.forward)) == (0, 1, 1)
    assert isinstance(view, Block) and "scale" in inspect.signature(view.forward).parameters
    view.eval().float()
    assert not block.training and block.shift.dtype is torch.float32


@pytest.mark.host
@pytest.mark.parametrize("way", ["deepcopy", "pickle"])
def test_a_copy_has_weights_of_its_own(way):
    view = checkpoint(Block(), verify=False)
    if way == "pickle":
        torch.save(view, file := io.BytesIO())
        assert b"checkpointing._" not in file.getvalue()
    other = (
        copy.deepcopy(view)
        if way == "deepcopy"
        else torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    )
    assert replays(other) == 1 and view.gain.grad is None and other.gain.grad is not None


def test_a_module_that_its_parent_has_already_is_not_registered_twice():
    model = nn.Sequential(Block())
    keys, model.run = list(model.state_dict()), checkpoint(model[0])
    assert list(model.state_dict()) == keys and (replays(model), replays(model.run)) == (0, 1)
    model[0] = checkpoint(model[0])
    assert list(model.state_dict()) == keys and replays(model) == 1


@pytest.mark.filterwarnings("ignore:Lazy", "ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.host
@pytest.mark.parametrize("kind", ["lazy", "hook", "parametrized", "later", "script", "slice"])
def test_modules_of_every_kind(kind):
    def scenario(wrap):
        net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh())
        module = {
            "lazy": lambda: wrap(nn.LazyLinear(4)),
            "hook": lambda: wrap(nn.utils.spectral_norm(nn.Linear(4, 4))),
            "parametrized": lambda: wrap(parametrizations.spectral_norm(nn.Linear(4, 4))),
            "later": lambda: parametrizations.spectral_norm(wrap(nn.Linear(4, 4))),
            "script": lambda: wrap(torch.jit.script(net)),
            "slice": lambda: wrap(net)[:3],
        }[kind]()
        loss = module(module(leaf(3, 4)).sin()).sum()
        return grads(loss, *module.parameters()), module.state_dict()

    agrees(scenario)


def test_a_list_of_modules_is_named():
    with pytest.raises(TypeError, match="each of the modules"):
        checkpoint(nn.ModuleList([Block()]))


@pytest.mark.host
@pytest.mark.filterwarnings("error:.*saves no memory")
@pytest.mark.parametrize("spelling", ["module", "function", "inline", "graph break"])
def test_inside_a_compiled_function(spelling):
    def scenario(wrap):
        block, x = Block(), leaf(8, 4)
        module, function = wrap(block), wrap(lambda h, scale: block(h, scale))
        broken = wrap(lambda h, scale: block(h, scale * (h.tolist() != [])))
        region = {"module": module, "function": function, "graph break": broken}.get(spelling)
        loss = lambda x: (region or wrap(block))(x, scale=2.0).sum()
        torch.compiler.reset()
        compiled = torch.compile(loss, backend="aot_eager", fullgraph=spelling != "graph break")
        return grads(compiled(x), x, block.gain), block.state_dict(), torch.rand(1)

    agrees(scenario)


@pytest.mark.host
def test_a_compiled_region_saves_only_its_arguments():
    def saved(wrap):
        shapes, fn = [], wrap(lambda h: (h @ h).sin() @ h)
        torch.compiler.reset()
        compiled = torch.compile(lambda h: fn(h).sum(), backend="aot_eager", fullgraph=True)
        compiled(x := leaf(4, 4))
        pack = lambda t: shapes.append(t.untyped_storage().data_ptr()) or t.detach()
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            compiled(x)
        return len(set(shapes))

    assert_same((saved(checkpoint), saved(lambda fn: fn) > 1), (1, True))


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.average = nn.Linear(4, 4), nn.Buffer(torch.ones(4))

    def forward(self, h):
        return (self.linear(h).tanh() + self.average).sin()

    def update(self, h):
        self.average.data.lerp_(h.detach().mean(0), 0.5)
        return h


@pytest.mark.host
@pytest.mark.parametrize("case", ["inside", "after", "eager backend"])
def test_a_compiled_region_is_not_recomputed_from_an_updated_buffer(case):
    def scenario(wrap):
        layer, norm = Averaging(), nn.BatchNorm1d(4)
        region = {
            "inside": wrap(lambda h: layer(layer.update(h))),
            "after": lambda h: layer.update(wrap(layer)(h)),
            "eager backend": wrap(lambda h: layer(norm(h))),
        }[case]
        torch.compiler.reset()
        backend = "eager" if case == "eager backend" else "aot_eager"
        loss = torch.compile(lambda h: region(h).sum(), backend=backend, fullgraph=True)(leaf(3, 4))
        return grads(loss, layer.linear.weight), layer.average, norm.state_dict()

    with pytest.warns(UserWarning, match="inside torch.compile saves no memory"):
        agrees(scenario)


def test_libraries_see_the_modules_own_class():
    class Registered(Block):
        def __init_subclass__(cls):
            raise AssertionError

    block = Registered()
    view = checkpoint(block)
    assert type(view).__name__ == "Registered" and type(view).forward is Block.forward
    assert {block: "its state"}[view] == "its state"
    copy.copy(view).eval()
    assert view.training
