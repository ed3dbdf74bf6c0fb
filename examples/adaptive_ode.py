"""Fits a differential equation through an adaptive solver, whose length `while_loop` leaves open.

A network learns the unknown friction of a Van der Pol oscillator from its trajectories. The
gradients are checked against torchdiffeq's direct backpropagation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchdiffeq
from _common import compare, difference, gradient, parser, save
from matplotlib.figure import Figure
from torch import Tensor, nn

from checkpointing import while_loop

TOLERANCE = 1e-4

Field = Callable[[Tensor], Tensor]


class State(NamedTuple):
    t: float
    dt: float
    y: Tensor
    slope: Tensor
    outputs: tuple[Tensor, ...]  # one for each of the times reached so far


def solve(field: Field, start: Tensor, times: list[float], **options: Any) -> Tensor:
    """The solution at each of the times, by the 3(2) pair of Bogacki and Shampine (1989)."""

    def attempt(state: State) -> State:
        t, dt, y, k1, outputs = state
        remaining = times[len(outputs)] - t
        h = min(dt, remaining)
        k2 = field(y + h / 2 * k1)
        k3 = field(y + 3 * h / 4 * k2)
        new = y + h / 9 * (2 * k1 + 3 * k2 + 4 * k3)
        k4 = field(new)
        with torch.no_grad():  # the choice of a step size is not differentiated
            error = h / 72 * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * k4) / (1 + y.abs())
            ratio = error.abs().max().item() / TOLERANCE
        dt = h * min(5.0, max(0.2, 0.9 * (ratio + 1e-9) ** (-1 / 3)))
        if ratio > 1:
            return state._replace(dt=dt)
        return State(t + h, dt, new, k4, (*outputs, new) if h == remaining else outputs)

    def unfinished(state: State) -> bool:
        return len(state.outputs) < len(times)

    state = State(times[0], 0.01, start, field(start), (start,))
    state = while_loop(unfinished, attempt, state, max_steps=10_000, **options)
    if unfinished(state):
        raise RuntimeError(f"the solver is stuck at t={state.t}")
    return torch.stack(state.outputs)


def oscillator(friction: Field) -> Field:
    """A spring, with a further force that depends on (position, velocity)."""
    return lambda y: torch.cat([y[:, 1:], friction(y) - y[:, :1]], 1)


def van_der_pol(y: Tensor) -> Tensor:
    return (1 - y[:, :1] ** 2) * y[:, 1:]


def main() -> None:
    args = parser(__doc__).parse_args()
    duration, updates = (2, 25) if args.quick else (6, 100)
    torch.manual_seed(0)

    times = [float(t) for t in range(duration + 1)]
    starts, held_out = 4 * torch.rand(2, 128, 2, device=args.device) - 2
    truth = oscillator(van_der_pol)
    observed, expected = solve(truth, starts, times), solve(truth, held_out, times)
    net = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 1))
    model = oscillator(net.to(args.device))

    def loss(**options: Any) -> Tensor:
        return (solve(model, starts, times, **options) - observed).square().mean()

    @torch.no_grad()
    def held_out_error() -> float:
        return (solve(model, held_out, times) - expected).square().mean().sqrt().item()

    @torch.no_grad()
    def trajectories(field: Field) -> Tensor:
        new_starts = starts.new_tensor([[0.4, 0.0], [2.0, 2.0], [-2.0, -2.0]])
        return solve(field, new_starts, [t / 20 for t in range(241)]).cpu()

    before, untrained = held_out_error(), trajectories(model)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.03)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    print(f"fitting {len(starts)} trajectories, each observed at {duration} times")
    for update in range(1, updates + 1):
        optimizer.zero_grad()
        (value := loss()).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if update % 25 == 0:
            print(f"  update {update}/{updates}: loss {value.item():.4f}", flush=True)

    print(f"held-out error: {before:.3f} before, {held_out_error():.3f} after")
    compare(loss, lambda: loss(block_size=0), net.parameters())
    # The solvers take different steps, so they agree only to the tolerance. That would swamp the
    # gradient of the fitted loss, which is near zero, so this differentiates the mean square.
    grid = torch.tensor(times, device=args.device)
    theirs = torchdiffeq.odeint(lambda _, y: model(y), starts, grid, rtol=1e-6, atol=1e-6)
    ours = solve(model, starts, times)
    gradients = (gradient(ys.square().mean(), net.parameters()) for ys in (ours, theirs))
    print(f"gradient difference from torchdiffeq: {difference(*gradients):.1e}")
    save(draw(trajectories(truth), untrained, trajectories(model)), args.out, "adaptive_ode")


def draw(truth: Tensor, before: Tensor, after: Tensor) -> Figure:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    figure.suptitle("Trajectories from starts that it was not trained on")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, paths, title in zip(panels, (before, after), ("Before", "After")):
        true = axes.plot(*truth.unbind(2), color="lightgray", linewidth=4)
        fitted = axes.plot(*paths.unbind(2), color="C0", linewidth=1)
        axes.scatter(*paths[0].T, color="C0", zorder=3)
        axes.set(title=title, xlabel="position", xlim=(-3, 3), ylim=(-3.3, 3.3))
    panels[0].set_ylabel("velocity")
    panels[1].legend([true[0], fitted[0]], ["true", "model"], loc="upper left")
    return figure


if __name__ == "__main__":
    main()
