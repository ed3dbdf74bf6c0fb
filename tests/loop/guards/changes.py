"""Steps in which a dict entry decides something that only the gradient shows.

Each is a function of `(knob, h, a, b)`, where `a` and `b` are equal weights. It comes with the
knob's value in the forward pass and the value that it has by the time of backward.
"""

import functools
import itertools

import torch
import torch.nn.functional as F

SCRIPT = torch.jit.CompilationUnit(
    "def scale(h, factor: float):\n"
    "    return (h.detach() + factor * (h - h.detach())).sin() * h.cos() + h\n"
    "def scale_by(h, factor):\n"
    "    return (h.detach() + factor * (h - h.detach())).sin() * h.cos() + h\n"
    "def scale_by_entry(h, table: Dict[str, float]):\n"
    "    return h.detach() + table['factor'] * (h - h.detach())\n"
    "def with_workspace(h, workspace, factor):\n"
    "    workspace[:4].copy_(h.detach())\n"
    "    return workspace[:4] + factor * (h - h.detach())\n"
)


def through(h, soft):
    """Has the value of `h`, bit for bit, and the gradient of `soft`."""
    return h.detach() + (soft - soft.detach())


class Scale(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(h, factor):
        return h.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        factor = {"half": 0.5, "all": 1.0}[ctx.factor] if type(ctx.factor) is str else ctx.factor
        return factor(grad) if callable(factor) else factor * grad, None


class SavedScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, factor):
        ctx.save_for_backward(factor)
        return h.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] * grad, None


class ComputedScale(torch.autograd.Function):
    """It keeps a tensor that nothing else holds, and a workspace."""

    @staticmethod
    def forward(ctx, h, factor, saves):
        ctx.factor = None if saves else factor.exp()
        ctx.save_for_backward(factor.exp() if saves else None, workspace(8))
        return h.clone()

    @staticmethod
    def backward(ctx, grad):
        return (ctx.saved_tensors[0] if ctx.factor is None else ctx.factor) * grad, None, None


class Seeded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, seed):
        ctx.seed, ctx.key = seed, (id(h), h.data_ptr())
        return h.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.seed % 7), None


GARBAGE = itertools.count()


def workspace(size):
    """Uninitialised memory, of which all but the first element is sure to differ in each pass."""
    made = torch.empty(size)
    made[1:] = next(GARBAGE)
    return made


def packed(hooks, knob, h):
    with hooks:
        return scale(knob, h, None, None)


def opaquely():
    return torch.autograd.graph.saved_tensors_hooks(lambda t: lambda: t, lambda get: get())


def with_a_key(h, seed):
    key = id(h)
    return hooked(h, lambda grad: grad * (seed % 7) if key else None)


def hooked_twice(h, factor):
    h.register_hook(lambda grad: grad * factor)
    h.register_hook(lambda grad: grad + factor * grad)
    return h


def last_rows(knob, h, a, b):
    return through(h, F.linear(h, knob)[-4:])


def frozen_pair(rows):
    """Two parameters that differ only in their last rows."""
    first = ramp(4 * rows).view(-1, 4)
    second = torch.cat([first[:-400], -first[-400:]])
    return [torch.nn.Parameter(values, False) for values in (first, second)]


def updated_through_a_view(knob, h, a, b):
    zeros = h - h.detach()
    zeros[:2].mul_(knob)
    return h.detach() + zeros


def hooked(h, hook):
    if hook:
        h.register_hook(hook)
    return h


def with_node_hook(h, is_hooked):
    if is_hooked:
        h.grad_fn.register_prehook(lambda grads: (grads[0] / 2,))
    return h


def half(grad):
    return grad / 2


def hook_on_one_of_two(on_first, h):
    first, second = h.sin(), h.cos()
    (first if on_first else second).register_hook(half)
    return first + second


def scale(factor, h, a, b):
    return through(h, h * factor)


def ramp(size):
    return torch.linspace(0.5, 1.0, size)


def one_changed(tensor):
    tensor[7] += 0.25
    return tensor


OPERATORS = {
    "a number": (scale, lambda: (0.5, 0.51)),
    "the last digits of a number": (scale, lambda: (0.5, 0.5 + 1e-7)),
    "the last digits of a tensor": (scale, lambda: (ramp(4), ramp(4) + 1e-7)),
    "the end of a frozen parameter": (last_rows, lambda: frozen_pair(10_000)),
    "an integer": (scale, lambda: (-1, -2)),
    "a scalar tensor": (scale, lambda: (torch.tensor(0.5), torch.tensor(0.51))),
    "a permuted tensor": (scale, lambda: (ramp(4), ramp(4).flip(0))),
    "a tensor made from another": (
        lambda knob, h, a, b: through(h, h / knob.exp()),
        lambda: (ramp(4), ramp(4) + 0.1),
    ),
    "one element of a matrix": (
        lambda knob, h, a, b: through(h, (h @ knob.view(100, 4).t()).view(25, 4).mean(0)),
        lambda: (ramp(400), one_changed(ramp(400))),
    ),
    "a large frozen parameter": (
        lambda knob, h, a, b: through(h, F.linear(h, knob).view(-1, 4).mean(0)),
        lambda: [torch.nn.Parameter(ramp(20_000).view(-1, 4) * n, False) for n in (1, 2)],
    ),
    "a mask": (
        lambda knob, h, a, b: torch.where(knob, h, h.detach()),
        lambda: (ramp(4) > 0.6, ramp(4) > 0.7),
    ),
    "an index tensor": (
        lambda knob, h, a, b: through(h, h[knob]),
        lambda: (torch.tensor([0, 1, 2, 3]), torch.tensor([1, 0, 2, 3])),
    ),
    "an offset": (
        lambda knob, h, a, b: through(h, torch.cat([h, h])[knob : knob + 4]),
        lambda: (0, 1),
    ),
    "a shift": (lambda knob, h, a, b: through(h, h.roll(knob)), lambda: (1, 2)),
    "a slope": (lambda knob, h, a, b: through(h, F.leaky_relu(h, knob)), lambda: (0.5, 0.9)),
    "a string": (
        lambda knob, h, a, b: through(h, F.gelu(h, approximate=knob)),
        lambda: ("none", "tanh"),
    ),
    "two constants that swap": (
        lambda knob, h, a, b: through(h, h.sin() * knob[0] + h.cos() * knob[1]),
        lambda: ((0.5, 0.7), (0.7, 0.5)),
    ),
    "a rounded estimator": (
        lambda knob, h, a, b: (soft := (h * knob).tanh()) + (h - soft).detach(),
        lambda: (ramp(4), ramp(4) * 2),
    ),
    "which output": (
        lambda knob, h, a, b: through(h, torch.stack([h, h.flip(0)]).unbind()[knob]),
        lambda: (0, 1),
    ),
    "a detach": (lambda knob, h, a, b: h + (h.detach() if knob else h).sin(), lambda: (0, 1)),
    "equal weights": (
        lambda knob, h, a, b: torch.sin(h @ (a, b)[knob]) @ (b, a)[knob],
        lambda: (0, 1),
    ),
}

FUNCTIONS = {
    f"{name} on ctx": (lambda knob, h, a, b: Scale.apply(h, knob), values)
    for name, values in {
        "a number": lambda: (0.5, 0.6),
        "a string": lambda: ("half", "all"),
        "a tensor": lambda: (ramp(4), ramp(4) * 2),
        "a tensor that was written to": lambda: (ramp(4).add_(1), ramp(4).add_(2)),
        "a function": lambda: (half, torch.tanh),
    }.items()
}

OUTSIDE_TRANSFORMS = {
    "a tensor that a Function saves": (
        lambda knob, h, a, b: SavedScale.apply(h, knob),
        lambda: (ramp(4), ramp(4) * 2),
    ),
    "a tensor that a Function computes for ctx": (
        lambda knob, h, a, b: ComputedScale.apply(h, knob, False),
        lambda: (ramp(4), ramp(4) * 2),
    ),
    "a tensor that a Function computes and saves": (
        lambda knob, h, a, b: ComputedScale.apply(h, knob, True),
        lambda: (ramp(4), ramp(4) * 2),
    ),
    "a seed beside an address": (
        lambda knob, h, a, b: Seeded.apply(h, knob),
        lambda: (1 << 40, 1 << 41),
    ),
    "a packed tensor": (
        lambda knob, h, a, b: packed(opaquely(), knob, h),
        lambda: (ramp(4), ramp(4) * 2),
    ),
    "a large packed tensor": (
        lambda knob, h, a, b: packed(torch.autograd.graph.save_on_cpu(), knob, h)[-1],
        lambda: frozen_pair(10_000),
    ),
    "an entry for TorchScript": (
        lambda knob, h, a, b: SCRIPT.scale_by_entry(
            h, {"factor": knob, "other": next(GARBAGE) / 2}
        ),
        lambda: (0.5, 0.6),
    ),
    "a tensor beside a workspace for TorchScript": (
        lambda knob, h, a, b: SCRIPT.with_workspace(h, workspace(12), knob),
        lambda: (ramp(4), ramp(4) * 2),
    ),
    "the end of a large tensor for TorchScript": (
        lambda knob, h, a, b: SCRIPT.scale_by(h, knob)[-1],
        lambda: frozen_pair(40_000),
    ),
    "a computed tensor on ctx that changes the rounding": (
        lambda knob, h, a, b: Scale.apply(h, knob * 2) + 1e-15 * knob.sum().item(),
        lambda: (ramp(4), ramp(4) * 2),
    ),
    "a number for TorchScript": (lambda knob, h, a, b: SCRIPT.scale(h, knob), lambda: (0.5, 0.6)),
    "a tensor for TorchScript": (
        lambda knob, h, a, b: SCRIPT.scale_by(h, knob),
        lambda: (ramp(4), ramp(4) * 2),
    ),
    "a number beside TorchScript": (
        lambda knob, h, a, b: SCRIPT.scale(through(h, h * knob), 0.5),
        lambda: (0.5, 0.6),
    ),
}

HOOKS = {
    "a hook is dropped": (lambda knob, h, a, b: hooked(h.sin(), knob), lambda: (half, None)),
    "a hook is added": (lambda knob, h, a, b: hooked(h.sin(), knob), lambda: (None, half)),
    "a hook on the state": (lambda knob, h, a, b: hooked(h, knob), lambda: (half, None)),
    "a hook on a view": (lambda knob, h, a, b: hooked(h.view(4), knob), lambda: (half, None)),
    "another hook": (lambda knob, h, a, b: hooked(h.sin(), knob), lambda: (half, torch.tanh)),
    "a hook moves": (lambda knob, h, a, b: hook_on_one_of_two(knob, h), lambda: (True, False)),
    "a hook on a node": (lambda knob, h, a, b: with_node_hook(h.sin(), knob), lambda: (1, 0)),
    "a number in a hook": (
        lambda knob, h, a, b: hooked(h.sin(), lambda grad: grad * knob),
        lambda: (0.5, 0.6),
    ),
    "a tensor in a hook": (
        lambda knob, h, a, b: hooked(h.sin(), lambda grad: grad * knob),
        lambda: (ramp(4), ramp(4) * 2),
    ),
    "a variable that two hooks share": (
        lambda knob, h, a, b: hooked_twice(h.sin(), knob),
        lambda: (ramp(4), ramp(4) * 2),
    ),
    "a seed beside an address in a hook": (
        lambda knob, h, a, b: with_a_key(h.sin(), knob),
        lambda: (1 << 40, 1 << 41),
    ),
    "a number in a partial hook": (
        lambda knob, h, a, b: hooked(h.sin(), functools.partial(torch.mul, other=knob)),
        lambda: (0.5, 0.6),
    ),
}


class Changing:
    """A loop's body that reads the knob in the step `at`, and otherwise uses its first value."""

    def __init__(self, case, at):
        self.step, values = case
        self.first, self.later = values()
        self.knobs, self.at = {"knob": self.first}, at

    def change(self):
        self.knobs["knob"] = self.later

    def body(self, a, b):
        def body(state):
            t, h = state
            h = self.step(self.knobs["knob"] if t == self.at else self.first, h, a, b)
            return t + 1, torch.sin(h @ a) + h @ b / 2

        return body
