"""Loops with the types and hooks of other libraries."""

import pytest
import torch
from torch import nn

from checkpointing import gradient_checkpointing, scan
from tests.oracle import assert_same, grads, leaf, matches, rotation

pytestmark = pytest.mark.ecosystem


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("kind", ["dict", "class"])
def test_a_tensordict_as_the_state(kind, in_place, schedule):
    import tensordict

    @tensordict.tensorclass
    class State:
        h: torch.Tensor

    make = State if kind == "class" else tensordict.TensorDict

    def scenario(loop):
        w, h = rotation(), leaf(3, 4)

        def body(state):
            h = torch.sin(state.get("h") @ w)
            return state.set("h", h) if in_place else make(h=h, batch_size=[3])

        given = make(h=h, batch_size=[3])
        out = loop(given, body, 8)
        return grads(out.get("h").sum(), w, h), given.get("h"), out is given

    matches(scenario, **schedule)


def test_a_tensordict_as_y():
    import tensordict

    step = lambda h, _: (h.sin(), tensordict.TensorDict(h=h, batch_size=[3]))
    _, ys = scan(step, h := leaf(3, 4), length=5)
    assert ys.batch_size == (5, 3)
    assert_same(ys[1]["h"], h.sin())


def test_opacus_finds_the_same_per_sample_gradients(schedule):
    from opacus import GradSampleModule

    def scenario(loop):
        cell = GradSampleModule(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
        loop(leaf(5, 4), lambda h: h + cell(h), 7).square().mean().backward()
        return [(weight.grad, weight.grad_sample) for weight in cell.parameters()]

    matches(scenario, **schedule)


def regression():
    """A network, and its loss as a function of its output and of a meta-parameter."""
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    x, y, scale = torch.randn(16, 4), torch.randn(16, 1), leaf(16, 1)
    return net, lambda call: (call(x) * scale - y).square().mean(), scale


@pytest.mark.parametrize(
    ("name", "options"),
    [("adam", {"eps_root": 1e-8}), ("sgd", {"momentum": 0.9, "dampening": 0.5})],
)
def test_a_functional_optimiser_of_torchopt(name, options, schedule):
    import torchopt

    def scenario(loop):
        def body(state):
            weights, moments = state
            loss = loss_of(lambda x: torch.func.functional_call(net, weights, x))
            slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            updates, moments = optimiser.update(dict(zip(weights, slopes)), moments, inplace=False)
            return torchopt.apply_updates(weights, updates, inplace=False), moments

        net, loss_of, scale = regression()
        optimiser = getattr(torchopt, name)(0.01, moment_requires_grad=True, **options)
        start = dict(net.named_parameters())
        end, _ = loop((start, optimiser.init(start)), body, 8)
        loss = loss_of(lambda x: torch.func.functional_call(net, end, x))
        return grads(loss, scale, *start.values())

    matches(scenario, **schedule)


@pytest.mark.parametrize(
    ("name", "options"), [("MetaAdam", {"eps_root": 1e-8}), ("MetaSGD", {"momentum": 0.9})]
)
def test_a_meta_optimiser_of_torchopt_with_its_state_carried(name, options, schedule):
    import torchopt

    def scenario(loop):
        def extract():
            return [torchopt.extract_state_dict(owner) for owner in (net, optimiser)]

        def recover(state):
            for owner, part in zip((net, optimiser), state):
                torchopt.recover_state_dict(owner, part)

        def body(state):
            recover(state)
            optimiser.step(loss_of(net))
            return extract()

        net, loss_of, scale = regression()
        start, optimiser = list(net.parameters()), getattr(torchopt, name)(net, 0.01, **options)
        recover(loop(extract(), body, 8))
        return grads(loss_of(net), scale, *start), torchopt.pytree.tree_leaves(extract()[1])

    matches(scenario, **schedule)


@pytest.mark.parametrize("library", ["higher", "torchopt"])
def test_an_optimiser_that_holds_the_weights_is_warned_of(library):
    net, loss_of, _ = regression()
    if library == "higher":
        import higher

        plain = torch.optim.SGD(net.parameters(), lr=0.01)
        start, net = list(net.parameters()), higher.monkeypatch(net)
        optimiser = higher.get_diff_optim(plain, start, fmodel=net)
    else:
        import torchopt

        optimiser = torchopt.MetaSGD(net, 0.01)
    with pytest.warns(UserWarning, match=r"saves little memory.* net\[0\]\.weight.* optimiser"):
        gradient_checkpointing(None, lambda _: optimiser.step(loss_of(net)) and None, 20)
