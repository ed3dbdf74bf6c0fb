"""A graph break does not disturb the body, whatever it was doing or catches."""

import pytest
import torch
from torch import nn

from tests.oracle import grads, leaf, matches, scan_matches

pytestmark = [
    pytest.mark.usefixtures("compiled_graphs"),
    pytest.mark.filterwarnings("ignore:compile=True"),
]
MODES = pytest.mark.parametrize(
    ("steps", "options"),
    [(14, {"compile": True}), (200, {"block_size": 16})],
    ids=["compiled", "long"],
)
READS = {
    "float": lambda h: 1 + float(h.detach().norm()),
    "item": lambda h: 1 + h.norm().item(),
    "solver": lambda h: torch.linalg.cholesky(torch.diag(h.square() + 1)).sum(),
    "gradient": lambda h: 2 + torch.autograd.grad(h.sin().sum(), h, create_graph=True)[0],
}


@MODES
@pytest.mark.parametrize("caught", [Exception, BaseException])
@pytest.mark.parametrize("read", READS)
@pytest.mark.eager
def test_a_handler_that_the_plain_loop_never_enters(read, caught, steps, options):
    def scenario(loop):
        w, h, failures = leaf(4), leaf(4), []

        def body(h):
            try:
                scale = READS[read](h)
            except caught:
                failures.append(None)
                scale = 7
            return h + 0.05 * (h * w / scale).sin()

        return grads(loop(h, body, steps).sum(), w, h), len(failures)

    matches(scenario, **options)


def test_a_side_effect_that_only_a_step_without_grad_has():
    def scenario(loop):
        w, h, failures = leaf(4), leaf(4), []

        def body(h):
            h = h + 0.05 * (h * w).sin()
            if not h.requires_grad:
                failures.append(None)
            return h

        return grads(loop(h, body, 200).sum(), w, h), len(failures)

    matches(scenario, block_size=16)


@pytest.mark.eager
def test_a_handler_that_only_the_traced_step_enters():
    def scenario(scan):
        table, xs = leaf(5, 4), torch.randint(5, (14, 1))
        xs[1:4] = 9

        def step(h, x):
            try:
                h = h + table.index_select(0, x)[0]
            except IndexError:
                h = h * 0.9
            return h.sin(), h

        return grads(scan(step, leaf(4), xs)[1].sum(), table)

    scan_matches(scenario, compile=True)


@MODES
@pytest.mark.parametrize("read", READS)
@pytest.mark.eager
def test_a_body_that_switches_a_module_and_back(read, steps, options):
    def scenario(loop):
        net, h = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3)), leaf(4)

        def body(h):
            moved = net(h)
            net.eval().requires_grad_(False)
            scale = READS[read](h)
            net.train().requires_grad_(True)
            return h + 0.05 * (moved / scale).sin()

        return grads(loop(h, body, steps).sum(), h, *net.parameters())

    matches(scenario, **options)
