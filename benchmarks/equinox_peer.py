"""The workloads in JAX, on the same numbers, through Equinox's checkpointed scan."""

from collections.abc import Callable
from typing import Any

import equinox.internal
import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from .workloads import Workload

# Each returns step(params, carry, x) and loss(params, carry, ys).
Model = tuple[Callable[..., Any], Callable[..., Any]]


def _array(value: Tensor | int) -> jax.Array:
    """Copies first, since `rematerialize` would keep a tensor whose memory NumPy has seen."""
    return jnp.asarray(torch.as_tensor(value).detach().cpu().clone().numpy())


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _mean(_params: Any, _carry: Any, ys: jax.Array) -> jax.Array:
    return ys.mean()


def small_rnn(_: Workload) -> Model:
    def step(params: Any, carry: Any, x: jax.Array) -> Any:
        (gate, mix), (h,) = params, carry
        z = jax.nn.sigmoid(h @ gate + x)
        h = z * h + (1 - z) * jnp.tanh(h @ mix + x)
        return (h,), jnp.mean(h**2)

    return step, _mean


def lstm(_: Workload) -> Model:
    def step(params: Any, carry: Any, x: jax.Array) -> Any:
        (w_input, w_hidden, b_input, b_hidden, w_head, b_head), (h, c) = params, carry
        i, f, g, o = jnp.split(x @ w_input.T + b_input + h @ w_hidden.T + b_hidden, 4, axis=1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), jnp.mean((h @ w_head.T + b_head - x) ** 2)

    return step, _mean


def wave(workload: Workload) -> Model:
    source = _array(_captured(workload.step, "source"))

    def step(params: Any, carry: Any, amplitude: jax.Array) -> Any:
        (velocity,), (u, before) = params, carry
        laplacian = sum(jnp.roll(u, shift, axis) for axis in (0, 1) for shift in (1, -1)) - 4 * u
        after = 2 * u - before + velocity * velocity * laplacian + amplitude * source
        return (after, u), jnp.mean(after[120] ** 2)

    return step, _mean


def meta(workload: Workload) -> Model:
    labels = _array(_captured(_captured(workload.step, "error"), "labels"))
    held_out = _array(_captured(workload.loss, "held_out"))

    def error(w: Any, inputs: jax.Array) -> jax.Array:
        scores = jax.nn.log_softmax(jnp.tanh(jnp.tanh(inputs @ w[0]) @ w[1]) @ w[2])
        return -jnp.take_along_axis(scores, labels[:, None], axis=1).mean()

    def step(params: Any, weights: Any, decay: jax.Array) -> Any:
        images, rate = params
        inner, grads = jax.value_and_grad(error)(weights, images)
        return tuple(w - rate * decay * g for w, g in zip(weights, grads)), inner

    return step, lambda _params, weights, _ys: error(weights, held_out)


def forced(workload: Workload) -> Model:
    rain = _array(_captured(workload.step, "rain"))

    def step(params: Any, carry: Any, observed: jax.Array) -> Any:
        (rates,), (day, soil, river) = params, carry
        season = 1 + 0.5 * jnp.cos(2 * jnp.pi * day / 365)
        runoff = rain[day] * jax.nn.sigmoid(4 * (soil - 1))
        soil = soil + rain[day] - runoff - (season * rates[0] + rates[1]) * soil
        river = (1 - rates[2]) * river + runoff
        return (day + 1, soil, river), jnp.mean((rates[2] * river - observed) ** 2)

    return step, _mean


_MODELS = {model.__name__: model for model in (small_rnn, lstm, wave, meta, forced)}


def equinox_job(name: str, workload: Workload) -> Callable[[], list[Tensor]]:
    step, loss = _MODELS[name](workload)
    inputs = jax.tree.map(_array, (workload.params, workload.init, workload.xs))

    @jax.jit
    @jax.grad
    def gradients(params: Any, init: Any, xs: jax.Array) -> jax.Array:
        results = equinox.internal.scan(
            lambda carry, x: step(params, carry, x), init, xs, kind="checkpointed"
        )
        return loss(params, *results)

    return lambda: [torch.from_numpy(np.array(gradient)) for gradient in gradients(*inputs)]
