"""What each of the compiler's own rewrites gains, on code that it was not written for.

python -m benchmarks.rewrites
"""

import collections
import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from checkpointing import scan
from checkpointing._compile import kernels, rules, stepper, totals
from checkpointing._native import implementation

from .measure import interleaved, print_table, ratio

Job = Callable[[], None]


def _job(body: Callable[[Any], Any], init: Any, steps: int) -> Job:
    def run() -> None:
        end = scan(lambda state, _: (body(state), None), init, length=steps, compile=True)[0]
        (end[-1] if isinstance(end, tuple) else end).sum().backward()

    return run


def lorenz() -> Job:
    forcing = torch.tensor(8.0, requires_grad=True)

    def body(x: Tensor) -> Tensor:
        return x + 0.001 * ((x.roll(-1, 1) - x.roll(2, 1)) * x.roll(1, 1) - x + forcing)

    return _job(body, torch.randn(64, 400), 400)


def gray_scott() -> Job:
    rates = torch.tensor([0.16, 0.08, 0.035, 0.06], requires_grad=True)

    def laplacian(a: Tensor) -> Tensor:
        return a.roll(1, 0) + a.roll(-1, 0) + a.roll(1, 1) + a.roll(-1, 1) - 4 * a

    def body(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        (u, v), reaction = state, state[0] * state[1] * state[1]
        return (
            u + rates[0] * laplacian(u) - reaction + rates[2] * (1 - u),
            v + rates[1] * laplacian(v) + reaction - (rates[2] + rates[3]) * v,
        )

    return _job(body, (torch.rand(128, 128), 0.2 * torch.rand(128, 128)), 400)


def neural_ode() -> Job:
    field = nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 4))
    return _job(lambda h: h + 0.01 * field(h), torch.randn(256, 4), 400)


def covariance() -> Job:
    transition, noise = (0.3 * torch.randn(6, 6)).requires_grad_(), torch.eye(6)
    return _job(lambda p: 0.5 * transition @ p @ transition.T + noise, torch.eye(6), 2000)


def control() -> Job:
    inputs = torch.zeros(2000, 64, requires_grad=True)
    return _job(lambda s: (s[0] + 1, 0.99 * s[1].sin() + inputs[s[0]]), (0, torch.ones(64)), 2000)


def charges() -> Job:
    strength = torch.rand(256, requires_grad=True)

    def body(x: Tensor) -> Tensor:
        gaps = x[:, None] - x
        return x + 0.001 * (strength * gaps * (gaps.square() + 0.1) ** -1.5).sum(1)

    return _job(body, torch.randn(256), 300)


def residual_net() -> Job:
    layer = nn.Linear(512, 512)
    return _job(lambda h: h + 0.01 * layer(h).relu(), torch.randn(128, 512), 200)


def _without_rule(op: Any) -> Any:
    others = {key: rule for key, rule in rules.RULES.items() if key is not op}
    return mock.patch.dict(rules.RULES, others, clear=True)


def _with_kernels(cache: Any, change: Any, job: Job) -> None:
    with mock.patch.object(kernels, "_cache", cache), change:
        job()


def main() -> None:
    aten, rows = torch.ops.aten, []
    for rewrite, code, make, removed in [
        ("`roll` by slices", "Lorenz 96", lorenz, _without_rule(aten.roll.default)),
        ("`roll` by slices", "Gray-Scott", gray_scott, _without_rule(aten.roll.default)),
        ("`tanh`", "A neural ODE", neural_ode, mock.patch.object(rules, "tanh", torch.tanh)),
        (
            "Tiny products without BLAS",
            "A covariance",
            covariance,
            mock.patch.object(rules, "_TINY", 0),
        ),
        ("Powers by `rsqrt`", "Charges on a line", charges, _without_rule(aten.pow.Tensor_Scalar)),
        (
            "Products with AVX-512",
            "A residual net",
            residual_net,
            mock.patch.multiple(implementation(), mm=torch.mm, addmm=torch.addmm),
        ),
        (
            "One scatter for a table's gradient",
            "Open-loop control",
            control,
            mock.patch.object(totals, "_deferred_operands", lambda _: []),
        ),
        (
            "The native loop",
            "Open-loop control",
            control,
            mock.patch.object(stepper, "NativeLoop", lambda *_: mock.Mock(nbytes=math.inf)),
        ),
    ]:
        torch.manual_seed(0)
        job, changes = make(), {"with": contextlib.nullcontext(), "without": removed}
        jobs = {
            name: functools.partial(_with_kernels, collections.OrderedDict(), change, job)
            for name, change in changes.items()
        }
        for compiling in jobs.values():
            compiling()
        times = interleaved(jobs, 12, "cpu")
        rows.append([rewrite, code, f"{ratio(times['without'], times['with']):.2f}"])
    print_table(["Rewrite", "Code", "Time without it / time with it"], rows)


if __name__ == "__main__":
    main()
