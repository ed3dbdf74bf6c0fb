"""Operators whose kernels or decompositions behave differently while they are being compiled."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import checkpointing
from tests.compile.scenarios import compiled_matches, through
from tests.oracle import grads, leaf, matches

pytestmark = pytest.mark.usefixtures("no_fallback")


def pseudo_inverses(loop):
    """The kernel of `pinv` makes a lazy conjugate, which a dispatch mode would make it ignore."""
    h = torch.randn(3, 3, dtype=torch.complex128, requires_grad=True)
    return grads(loop(h, lambda h: h + 0.1 * torch.linalg.pinv(h), 7).real.sum(), h)


def test_the_traced_step_keeps_lazy_conjugates(compiled_graphs):
    matches(pseudo_inverses, compile=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Torchinductor does not support")
def test_the_first_call_of_a_kernel_keeps_lazy_conjugates():
    matches(pseudo_inverses, compile=True)


def test_take_with_an_index_that_has_no_dimensions(compiled_graphs):
    compiled_matches(lambda scan: through(lambda h, x: h * h.take(x.argmax() - 5), scan))


@pytest.mark.parametrize("order", [1, 2])
def test_a_derivative_that_builds_another_graph_under_the_tracer(compiled_graphs, order):
    def body(h):
        return h - 0.1 * torch.autograd.grad(h.sin().max().square(), h, create_graph=True)[0]

    def scenario(loop):
        loss = loop(h := leaf(4), body, 8).sin().sum()
        if order == 2:
            loss = torch.autograd.grad(loss, h, create_graph=True)[0].square().sum()
        return grads(loss, h)

    matches(scenario, compile=True)


def test_a_loss_that_checks_its_variance(compiled_graphs):
    loss = lambda h, x: F.gaussian_nll_loss(h, x, h.exp(), reduction="none")
    compiled_matches(lambda scan: through(loss, scan))


def test_a_late_negative_variance_raises_what_the_plain_loop_raises(compiled_graphs):
    variances = torch.ones(30, 4)
    variances[20, 1] = -1
    step = lambda h, variance: (h.sin(), F.gaussian_nll_loss(h, h.cos(), variance))
    with pytest.raises(ValueError, match="var has negative"):
        checkpointing.scan(step, leaf(4), variances, compile=True)


@pytest.mark.slow
def test_a_decomposition_that_needs_the_rest_of_inductor_in_a_fresh_process():
    program = (
        "import torch, checkpointing, warnings\n"
        "warnings.filterwarnings('error', 'compile=True')\n"
        "h = torch.randn(1, 2, 6, 6, requires_grad=True)\n"
        "body = lambda h: torch.nn.functional.max_pool2d(h, 3, 1, 1).sin()\n"
        "checkpointing.gradient_checkpointing(h, body, 6, compile=True)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
