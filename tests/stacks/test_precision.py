"""Autocast, loss scaling and accumulation."""

import functools

import pytest
import torch

import checkpointing

from ..oracle import assert_same, plain_loop, plain_scan, seeded
from .models import WIDTH, Cell, Recurrent, blocked_scan, gradients, sequence

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def single_precision(double_precision):
    """Autocast leaves float64 alone."""
    torch.set_default_dtype(torch.float32)


def error(actual, expected):
    flat = lambda tensors: torch.cat([t.double().flatten() for t in tensors])
    return ((flat(actual) - flat(expected)).norm() / flat(expected).norm()).item()


@HALVES
@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast(dtype, cached, backward_inside):
    def scenario(scan):
        model = Recurrent(scan)
        with torch.autocast("cpu", dtype, cache_enabled=cached):
            loss = model(sequence())
        with torch.autocast("cpu", dtype, enabled=backward_inside):
            loss.backward()
        return loss.detach(), gradients(model)

    (loss, grads), (plain_loss, plain) = (seeded(scenario, s) for s in (blocked_scan, plain_scan))
    assert_same(loss, plain_loss, 0)
    for name in plain:
        # Only a cached cast has its gradients summed in half precision.
        assert error([grads[name]], [plain[name]]) < (
            2 * torch.finfo(dtype).eps if cached else 1e-6
        )


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_grad_scaler_skips_and_takes_the_same_updates(micro_batches):
    def scenario(scan):
        model = Recurrent(scan)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.02)
        scaler, scales = torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-11), []
        before = [weight.detach().clone() for weight in model.parameters()]
        for _ in range(5):
            optimiser.zero_grad()
            for _ in range(micro_batches):
                with torch.autocast("cpu", torch.float16):
                    loss = model(sequence()) / micro_batches
                scaler.scale(loss.float()).backward()
            scaler.step(optimiser)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, [now.detach() - then for now, then in zip(model.parameters(), before)]

    (scales, moves), (plain_scales, plain) = (
        seeded(scenario, scan) for scan in (blocked_scan, plain_scan)
    )
    assert scales == plain_scales == [2.0**19, *[2.0**8] * 4]
    assert error(moves, plain) < 5e-3


def test_a_surrogate_loss_is_scaled_with_the_rest():
    def scenario(surrogate):
        cell, critic = Cell(), torch.nn.Linear(WIDTH, 1)
        weights = [*cell.parameters(), *critic.parameters()]
        scaler, x, terms = torch.amp.GradScaler("cpu", 256.0), torch.randn(2, WIDTH), []
        penalty = lambda h: critic(h).float().square().mean()

        def body(h):
            if surrogate:
                weight = scaler.scale(torch.tensor(0.5))
                return checkpointing.surrogate_loss(penalty, cell(h, x), weight=weight)
            terms.append(0.5 * penalty(h := cell(h, x)))
            return h

        loop = checkpointing.gradient_checkpointing if surrogate else plain_loop
        with torch.autocast("cpu", torch.float16):
            loss = loop(x, body, 8, block_size=3).float().square().mean() + sum(terms)
        scaler.scale(loss).backward()
        scaler.unscale_(torch.optim.SGD(weights))
        return [weight.grad for weight in weights]

    for actual, expected in zip(seeded(scenario, True), seeded(scenario, False)):
        assert error([actual], [expected]) < 5e-3


@pytest.mark.parametrize("one_backward", [False, True])
def test_gradients_accumulate_over_micro_batches(one_backward):
    def scenario(scan):
        model = Recurrent(scan).double()
        losses = (model(sequence(steps).double()) for steps in (8, 5, 11))
        for loss in [sum(losses)] if one_backward else losses:
            loss.backward()
        return gradients(model)

    assert_same(seeded(scenario, blocked_scan), seeded(scenario, plain_scan))


@HALVES
@pytest.mark.parametrize("autocast", [False, True], ids=["half_weights", "autocast"])
@pytest.mark.parametrize("options", [{"block_size": 2}, {}], ids=str)
def test_half_precision_sums_are_at_least_as_accurate(dtype, autocast, options):
    """The terms have one sign, so a running sum in half precision soon swallows them."""

    def gradient(scan, dtype, autocast=False):
        w = weight.to(torch.float32 if autocast else dtype).requires_grad_()
        step = lambda h, x: (h := 0.5 * h + x @ w, h)
        with torch.autocast("cpu", dtype if autocast else None, enabled=autocast):
            _, ys = scan(step, torch.zeros(2, WIDTH, dtype=dtype), xs.to(dtype))
        return torch.autograd.grad(ys.sum(), w)

    torch.manual_seed(0)
    weight, xs = torch.randn(WIDTH, WIDTH).double(), torch.rand(200, 2, WIDTH)
    exact = gradient(plain_scan, torch.float64)
    ours = gradient(functools.partial(checkpointing.scan, **options), dtype, autocast)
    plain = gradient(plain_scan, dtype, autocast)
    assert ours[0].dtype == plain[0].dtype
    assert error(ours, exact) <= min(error(plain, exact), torch.finfo(dtype).eps)
