"""The matrix products of compiled steps. They have a kernel of their own only on some CPUs."""

import random

import pytest
import torch

from checkpointing._native import implementation

SIDES = [0, 1, 7, 8, 13, 16, 17, 48, 63, 64, 65, 128, 129, 250, 300]


def matrix(rng, rows, columns):
    """Small integers, whose sums are exact, with NaN in the memory around them."""
    if is_transposed := rng.random() < 0.5:
        rows, columns = columns, rows
    stride, margin = rng.choice([1, 1, 1, 2]), rng.choice([0, 3])
    base = torch.full((rows + 2, stride * columns + margin), torch.nan, dtype=torch.float32)
    view = base[1:-1, margin::stride].copy_(torch.randint(-4, 5, (rows, columns)))
    if rows and rng.random() < 0.1:
        view = view[:1].expand(rows, columns)
    return view.T if is_transposed else view


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("count", [1, 3])
def test_any_sizes_and_layouts_give_the_exact_product(count, threads):
    rng = random.Random(count)
    threads(count)
    for _ in range(150):
        rows, depth, columns = rng.choices(SIDES, k=3)
        left, right = matrix(rng, rows, depth), matrix(rng, depth, columns)
        bias = matrix(rng, rng.choice([1, rows]), rng.choice([1, columns, columns]))
        around = torch.full((rows + 2, columns + 2), 0.5, dtype=torch.float32)
        expected, out = around.double(), around[1:-1, 1:-1]
        expected[1:-1, 1:-1] = left.double() @ right.double()
        implementation().mm(left, right, out=out)
        assert torch.equal(around, expected)
        alpha, beta = rng.choice([(1, 1), (1, 1), (2, 1), (1, -0.5)])
        expected[1:-1, 1:-1] = alpha * expected[1:-1, 1:-1] + beta * bias
        implementation().addmm(bias, left, right, alpha=alpha, beta=beta, out=out)
        assert torch.equal(around, expected)
        expected[1:-1, 1:-1] += left.double() @ right.double()
        implementation().addmm(out, left, right, out=out)
        assert torch.equal(around, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64])
def test_other_types_and_lazy_negation(dtype):
    left, right = torch.randint(2, (2, 20, 20)).to(dtype)
    implementation().mm(torch._neg_view(left), right, out=(out := torch.empty_like(left)))
    assert torch.equal(out, -left @ right)


def test_an_infinity_stays_in_its_own_row():
    left, right = torch.ones(2, 20, 20, dtype=torch.float32)
    left[3, 4] = torch.inf
    implementation().mm(left, right, out=(out := torch.empty_like(left)))
    assert torch.equal(out, left.sum(1, keepdim=True).expand(20, 20))


def test_a_long_sum_keeps_its_precision():
    left = torch.rand(8, 50_000, dtype=torch.float32)
    implementation().mm(left, left.T, out=(out := left.new_empty(8, 8)))
    torch.testing.assert_close(out.double(), left.double() @ left.double().T, rtol=1e-5, atol=0)


def test_factors_that_do_not_fit_are_refused():
    left = torch.ones(20, 20, dtype=torch.float32)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        implementation().mm(left, left[1:], out=torch.empty_like(left))
