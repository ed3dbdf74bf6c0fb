"""Operators that check their values compile, and a failed check raises eager's own error."""

import functools

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F

import checkpointing
from tests.compile.scenarios import compiled_matches, through
from tests.oracle import leaf, plain_scan

pytestmark = [pytest.mark.usefixtures("compiled_graphs", "no_fallback"), pytest.mark.slow]


def definite(h):
    return h @ h.T + torch.eye(3)


SOLVERS = {
    "solve": lambda h, x: torch.linalg.solve(definite(h), x),
    "inv": lambda h, x: torch.linalg.inv(definite(h)) @ x,
    "cholesky": lambda h, x: torch.cholesky_solve(x, torch.linalg.cholesky(definite(h))),
    "triangular": lambda h, x: torch.linalg.solve_triangular(definite(h).triu(), x, upper=True),
    "lu": lambda h, x: torch.linalg.lu_solve(*torch.linalg.lu_factor(definite(h)), x),
    "qr": lambda h, x: torch.linalg.qr(definite(h))[0] @ x,
    "eigenvalues": lambda h, x: torch.linalg.eigvalsh(definite(h))[:, None] * x,
    "singular values": lambda h, x: torch.linalg.svdvals(h)[:, None] * x,
    "determinant": lambda h, x: torch.linalg.slogdet(definite(h))[1] * x,
    "normal": lambda h, x: D.Normal(h, x.exp()).log_prob(x),
    "multivariate": lambda h, x: D.MultivariateNormal(h.T, definite(x)).rsample().T,
}


@pytest.mark.parametrize("name", SOLVERS)
def test_compiles(name):
    compiled_matches(functools.partial(through, SOLVERS[name]))


# Each fails if `x` is zero.
CHECKS = {
    "solve": lambda h, x: torch.linalg.solve(x * torch.eye(4), h),
    "cholesky": lambda h, x: h @ torch.linalg.cholesky(x * torch.eye(4)),
    "parameter": lambda h, x: D.Normal(h, x).rsample(),
    "sample": lambda h, x: h + D.LogNormal(0.0, 1.0).log_prob(x),
    "one_hot": lambda h, x: h + F.one_hot(x.long() - 1, 4),
    "unused result": lambda h, x: (D.Normal(h, x), h * 1)[1],
}


@pytest.mark.parametrize("name", CHECKS)
def test_a_late_failure_raises_what_the_plain_loop_raises(name):
    xs, errors = torch.ones(30), []
    xs[20] = 0
    for scan in (plain_scan, functools.partial(checkpointing.scan, compile=True)):
        torch.manual_seed(0)
        with pytest.raises((ValueError, RuntimeError)) as caught:
            scan(lambda h, x: (h := CHECKS[name](h, x).sin(), h), leaf(4), xs)
        errors.append((caught.type, str(caught.value).splitlines()[0]))
    assert errors[0] == errors[1]
