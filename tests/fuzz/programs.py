"""Small programs that stand for loop bodies, and an interpreter that runs one under any loop."""

import collections
import contextlib
import dataclasses
import random
import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import checkpointing
from tests.oracle import leaf, plain_loop, plain_scan, plain_while, rotation

WIDTH = 3


class Instruction(NamedTuple):
    operation: str
    target: int
    source: int
    capture: str
    when: str


class Program(NamedTuple):
    starts: list[str]  # how each state tensor begins
    container: str
    instructions: list[Instruction]
    y: int | None
    front: str
    steps: int
    options: dict
    used: list[bool]  # which results the loss reads: the state tensors, then the ys
    derivative: str
    wanted: int  # bits that pick the tensors to differentiate by
    counts: bool = True  # A step count in the state would break the promise of static=True.
    change: str = "nothing"
    afterwards: tuple = ()  # what the caller does with the results and the initial tensors

    @property
    def carries_a_capture(self):
        return self.uses("capture", "view of a capture") or not {"weight", "named"}.isdisjoint(
            self.starts
        )

    def uses(self, *operations):
        return any(instruction.operation in operations for instruction in self.instructions)


@dataclasses.dataclass(frozen=True)
class Frozen:
    items: tuple


class Named(NamedTuple):
    first: object
    rest: list


CONTAINERS = {
    "tuple": (tuple, list),
    "list": (list, list),
    "dict": (lambda items: dict(enumerate(items)), lambda state: list(state.values())),
    "deque": (lambda items: collections.deque(items, len(items)), list),
    "dataclass": (lambda items: Frozen(tuple(items)), lambda state: list(state.items)),
    "same list": (list, list),
    "same dict": (lambda items: dict(enumerate(items)), lambda state: list(state.values())),
    "named": (lambda items: Named(items[0], items[1:]), lambda state: [state.first, *state.rest]),
}
STARTS = ["constant", "leaf", "non-leaf", "same", "view", "derived", "weight"]
STARTS += ["parameter", "named", "function"]
CAPTURES = ["weight", "hooked", "child", "retained", "sibling", "constant", "own", "x"]
# What a body takes from the step's number.
COUNTED = {
    "row": lambda world, step: world.table[step],
    "window": lambda world, step: world.table[step : step + 2].sum(0),
    "corrected": lambda world, step: world.weight / (1 - 0.5 ** (step + 1)),
    "narrow": lambda world, step: world.narrow[step % 2] + world.narrow[1],
    "strided": lambda world, step: world.strided,
}
WHEN = {
    "always": lambda step: True,
    "odd": lambda step: step % 2,
    "late": lambda step: step >= 4,
    "very late": lambda step: step > 9,
    "early": lambda step: step < 1000,
    "once": lambda step: step == 3,
    "rare": lambda step: step % 67 == 7,
}
FRONTS = ["repeat", "scan", "reverse", "while"]
DERIVATIVES = ["backward", "grad", "inputs", "twice", "second"]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return (None, None) if grad is None else (grad * b, grad * a)


class Noted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, calls):
        ctx.calls = calls
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        ctx.calls.append(None)
        return grad, None


def _mark(world, a, b, c):
    marked = a + 0.1 * torch.sin(c)
    marked.mark = getattr(b, "mark", 0) + 1
    return marked


def _inspect(world, a, b, c):
    facts = getattr(b, "mark", 0), isinstance(b, nn.Parameter), b is world.named, b is world.weight
    return a + 0.1 * torch.sin(b + sum(fact * n for n, fact in enumerate(facts, 1)))


def _retain(world, a, b, c):
    made = a + 0.1 * torch.sin(b + c)
    if made.requires_grad:
        made.retain_grad()
        if not checkpointing.is_recomputing():
            world.retaining.append(made)
    return made


def _clip(grad):
    return None if grad is None else torch.tanh(grad)


def _slope(world, a, b, c):
    a = a if a.requires_grad else a.detach().requires_grad_()
    (slope,) = torch.autograd.grad(torch.cos(a + 0.3 * b + c).sum(), a, create_graph=True)
    return a - 0.1 * slope


def _force(world, a, b, c):
    at = b.detach().clone().requires_grad_()
    return a + 0.1 * torch.autograd.grad(torch.sin(at).sum(), at)[0]


def _penalty(world, a, b, c):
    loss = lambda state: torch.sin(state + c).sum()
    return checkpointing.surrogate_loss(loss, a * 1, weight=0.1) * 1


def _lazy_penalty(world, a, b, c):
    return checkpointing.SurrogateLoss.apply(lambda state: state[0].cos().sum(), a * 1)[0] * 1


def _nested(world, a, b, c):
    return world.inner(a, lambda h: 0.9 * h + 0.1 * torch.sin(h + b + c), 3, block_size=2)


def _norm(world, a, b, c):
    return a + 0.1 * world.norm(torch.stack([a, b + 1, world.constant]))[0]


# Each maps the target's tensor, the source's and a captured one to the target's new tensor.
OPERATIONS = {
    "rotate": lambda world, a, b, c: (a + 0.1 * torch.sin(world.watch(b + c))) @ world.matrix,
    "add": lambda world, a, b, c: a + 0.1 * torch.sin(b + c),
    "overwrite": lambda world, a, b, c: torch.sin(b + c),
    "alias": lambda world, a, b, c: b,
    "view": lambda world, a, b, c: b.view(-1),
    "capture": lambda world, a, b, c: c,
    "detach": lambda world, a, b, c: b.detach(),
    "in place": lambda world, a, b, c: a.add_(torch.sin(b + c), alpha=0.1),
    "dropout": lambda world, a, b, c: a + 0.1 * torch.dropout(torch.sin(b + 1), 0.5, True),
    "python": lambda world, a, b, c: a + 0.1 * random.gauss(0, 1),
    "numpy": lambda world, a, b, c: a + 0.1 * np.random.randn(),
    "generator": lambda world, a, b, c: a + 0.1 * torch.randn(WIDTH, generator=world.generator),
    "coin": lambda world, a, b, c: a + 0.1 * torch.bernoulli(torch.sigmoid(b + c).detach()),
    "solve": lambda world, a, b, c: a + 0.1 * torch.linalg.solve(world.matrix, torch.sin(b + c)),
    "function": lambda world, a, b, c: a + 0.1 * torch.sin(Product.apply(b + 1, c)),
    "hook": lambda world, a, b, c: a,
    "slope": _slope,
    "force": _force,
    "penalty": _penalty,
    "lazy penalty": _lazy_penalty,
    "nested": _nested,
    "norm": _norm,
    "module": lambda world, a, b, c: a + 0.1 * torch.sin(world.cell(b + c)),
    "lazy": lambda world, a, b, c: a + 0.1 * torch.dropout(world.lazy(b).sin(), 0.2, True),
    "own module": lambda world, a, b, c: a + 0.1 * world.layers[world.turn(b)](b + c),
    "through": lambda world, a, b, c: a + 0.1 * world.through(b + c),
    "gate": lambda world, a, b, c: a + 0.1 * torch.sin(b if world.open["now"] else b.detach()),
    "adapter": lambda world, a, b, c: a + torch.sin(b) * world.adapters[world.open["adapter"]],
    "mark": _mark,
    "inspect": _inspect,
    "retain": _retain,
    "leaf": lambda world, a, b, c: torch.cos(b).detach().requires_grad_(),
    "view of a capture": lambda world, a, b, c: c[:],
    "closure": lambda world, a, b, c: a + 0.1 * torch.sin(world.shared[2]),
    "kept": lambda world, a, b, c: setattr(world.cell, "last", a.exp()) or a,
}
# What the caller does between the two passes. Each leaves the values of a replay as they were.
CHANGES = ["nothing", "hook", "temperature", "eval", "gate", "adapter"]
AFTERWARDS = ["update result", "update given", "hook result", "hook given", "retain", "use given"]


class Cell(nn.Module):
    """Counts its calls in an attribute, and keeps an average through `.data`."""

    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(WIDTH, WIDTH), 0
        self.average = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)

    def forward(self, h):
        self.calls += self.training
        self.average.data.lerp_(h.detach(), 0.1)
        return self.linear(h + self.average) + 0.01 * self.calls


class World:
    """What a body captures."""

    def __init__(self, steps, inner):
        self.inner, self.calls, self.activations = inner, [], weakref.WeakSet()
        self.matrix, self.weight, self.hooked = rotation(WIDTH), leaf(WIDTH), leaf(WIDTH)
        self.table, self.xs = leaf(steps + 1, WIDTH), leaf(steps, WIDTH)
        self.child, self.retained = self.weight * 0.5, self.hooked + 1
        self.sibling, self.rows = (self.table * 2).unbind()[-1], (self.table + 1).unbind()
        self.constant, self.generator = torch.randn(WIDTH), torch.Generator().manual_seed(1)
        wide = torch.randn(2, 50)
        self.narrow, self.strided = wide[:, :WIDTH], wide[0, 1:10:3]
        self.norm = nn.BatchNorm1d(WIDTH)
        self.leaves = [self.matrix, self.weight, self.hooked, self.table, self.xs, self.norm.weight]
        self.cell, self.lazy, shift = Cell(), nn.LazyLinear(WIDTH), torch.zeros(WIDTH)
        self.layers = nn.ModuleList(Cell() for _ in range(3))
        self.adapters = [torch.zeros(WIDTH, requires_grad=True) for _ in range(2)]
        self.open = {"now": True, "adapter": 0}
        self.handle = self.cell.register_forward_hook(lambda _, args, out: out + shift)
        self.leaves += [shift.requires_grad_(), self.cell.linear.weight, *self.adapters]
        self.leaves += [self.layers[1].linear.weight]
        self.named, self.retaining, self.upstream_calls = self.table[0] * 2, [], []
        self.shared = None  # The initial container, if the body fills it again.
        temperature = 2.0

        def through(h):
            soft = torch.sigmoid(h / temperature)
            return (h > 0) + (soft - soft.detach())

        self.through = through
        self.retained.retain_grad()
        calls = self.calls
        self.hooked.register_hook(lambda grad: calls.append(None) or 2 * grad)

    def watch(self, activation):
        self.activations.add(activation.untyped_storage())
        return activation

    def turn(self, h):
        return int(h.detach().abs().sum() * 7) % len(self.layers)

    def change(self, what):
        if what == "hook":
            self.handle.remove()
        elif what == "temperature":
            self.through.__closure__[0].cell_contents = 0.5
        elif what == "eval":
            nn.ModuleList([self.cell, self.norm, self.layers]).eval()
        self.open.update({"now": what != "gate", "adapter": int(what == "adapter")})

    def start(self, kind, earlier):
        before = earlier[-1] if earlier else torch.randn(WIDTH)
        if kind == "parameter":
            self.leaves.append(nn.Parameter(torch.randn(WIDTH)))
            self.leaves[-1].mark = 2
            return self.leaves[-1]
        if kind == "function":
            self.leaves.append(leaf(WIDTH))
            return Noted.apply(self.leaves[-1], self.upstream_calls)
        if kind in ("leaf", "non-leaf"):
            self.leaves.append(leaf(WIDTH))
            return self.leaves[-1] if kind == "leaf" else self.leaves[-1] * 1
        made = {"constant": torch.randn(WIDTH), "same": before, "weight": self.weight}
        made["named"] = self.named
        return made.get(kind, before.view(-1) if kind == "view" else before + 1)


def _step(program, world, state, x):
    pack, unpack = CONTAINERS[program.container]
    step, made, *tensors = unpack(state)
    made = list(made)  # which tensors only the loop knows
    for operation, target, source, capture, when in program.instructions:
        if WHEN[when](step) and (operation != "closure" or world.shared is not None):
            i, j = target % len(tensors), source % len(tensors)
            if capture in COUNTED:
                captured = COUNTED[capture](world, step)
            elif capture in ("own", "x"):
                captured = world.rows[step] if capture == "own" or x is None else x
            else:
                captured = getattr(world, capture)
            if operation == "hook" and made[i] and tensors[i].requires_grad:
                tensors[i].register_hook(_clip)
            tensors[i] = OPERATIONS[operation](world, tensors[i], tensors[j], captured)
            if operation not in ("hook", "in place"):
                made[i] = made[j] if operation == "alias" else operation in ("rotate", "add")
    y = torch.zeros(WIDTH) if program.y is None else tensors[program.y % len(tensors)]
    items = [step + program.counts, tuple(made), *tensors]
    if world.shared is None:
        return pack(items), y
    for index, item in enumerate(items):
        state[index] = item
    return state, y


def _afterwards(program, given, results):
    """Does what the caller does between the loop and the loss. Returns the loss's further terms."""
    terms, hooked = [], set()
    # PyTorch fails an assertion if a node's second output retains its gradient and is then updated.
    for what, index in sorted(program.afterwards, key=lambda pair: pair[0] == "retain"):
        tensors = given if what.endswith("given") else results
        tensor = tensors[index % len(tensors)]
        if what == "use given":
            terms.append(tensor.sin().sum())
        elif what.startswith("update") and not (tensor.is_leaf and tensor.requires_grad):
            tensor.mul_(0.5)
        elif what.startswith("hook") and tensor.requires_grad and id(tensor) not in hooked:
            hooked.add(id(tensor))
            _ = tensor.grad_fn  # PyTorch crashes if a view's node is out of date.
            tensor.register_hook(_clip)
        elif what == "retain" and tensor.requires_grad:
            tensor.retain_grad()
    return terms


def _loop(program, world, state, plain):
    options = {} if plain else program.options
    body = lambda state: _step(program, world, state, None)[0]
    if program.front == "repeat":
        loop = plain_loop if plain else checkpointing.gradient_checkpointing
        return loop(state, body, program.steps, **options), None
    options = {name: value for name, value in options.items() if name != "checkpoint_last_iter"}
    if program.front == "while":
        unpack, loop = CONTAINERS[program.container][1], checkpointing.while_loop
        goes_on = lambda state: unpack(state)[0] + 0.5 * torch.rand(()) < program.steps
        return (plain_while if plain else loop)(goes_on, body, state, **options), None
    step_fn = lambda state, x: _step(program, world, state, x)
    scan = plain_scan if plain else checkpointing.scan
    return scan(step_fn, state, world.xs, reverse=program.front == "reverse", **options)


def _differentiate(program, loss, leaves):
    wanted = [t for i, t in enumerate(leaves) if program.wanted >> i & 1] or leaves
    if program.derivative == "grad":
        return torch.autograd.grad(loss, wanted, allow_unused=True)
    if program.derivative == "second":
        slopes = torch.autograd.grad(loss, wanted, allow_unused=True, create_graph=True)
        terms = [torch.sin(slope).sum() for slope in slopes if slope is not None]
        (loss + 0.01 * sum(terms)).backward()
        return slopes
    if program.derivative == "twice":
        loss.backward(retain_graph=True)
    loss.backward(inputs=wanted if program.derivative == "inputs" else None)
    return ()


def observe(program, plain, alive=None, within=contextlib.nullcontext):
    """Runs the program and its derivative. Returns all that a user could look at afterwards.

    `alive` is given the number of the steps' activations that are alive between the two passes.
    The loop runs in the context `within()`.
    """
    world = World(program.steps, plain_loop if plain else checkpointing.gradient_checkpointing)
    pack, unpack = CONTAINERS[program.container]
    given = []
    for kind in program.starts:
        given.append(world.start(kind, given))
    initial = pack([0, (False,) * len(given), *given])
    world.shared = initial if program.container.startswith("same") else None
    with within():
        state, ys = _loop(program, world, initial, plain)
    step, _, *results = unpack(state)
    results += [] if ys is None else [ys]
    seen = {
        "step": step,
        "values": [t.detach().clone() for t in results],
        "requires_grad": [t.requires_grad for t in results],
        "given": [t.detach().clone() for t in given],
        "objects": [state is initial, [[t is g for g in given] for t in results if t.is_leaf]],
        "traits": [(type(t), getattr(t, "mark", None), t.is_leaf) for t in results],
        "between": torch.rand(()),
    }
    if alive is not None:
        alive(len(world.activations))
    world.change(program.change)
    terms = _afterwards(program, given, results)
    terms += [(t * torch.randn_like(t)).sum() for t, used in zip(results, program.used) if used]
    if terms and (loss := sum(terms)).requires_grad:
        seen["returned"] = _differentiate(program, loss, world.leaves)
    seen["grads"] = [t.grad for t in (*world.leaves, world.retained)]
    # A tensor that the body has kept is not the result itself, and misses an update of that.
    is_updated = any(what.startswith("update") for what, _ in program.afterwards)
    kept = [] if is_updated else world.retaining
    with_grad = [t for t in (*results, *kept) if t.is_leaf or t.retains_grad]
    if program.derivative in ("backward", "twice"):
        seen["other grads"] = [t.grad for t in with_grad]
        seen["upstream calls"] = len(world.upstream_calls)
    seen["hook calls"] = len(world.calls)
    seen["buffers"] = list(world.norm.buffers())
    seen["modules"] = [(cell.calls, cell.average) for cell in (world.cell, *world.layers)]
    seen["hooks"] = len(world.cell._forward_hooks)
    seen["streams"] = [torch.rand(()), torch.rand((), generator=world.generator)]
    seen["other streams"] = [random.gauss(0, 1), np.random.randn()]
    return seen
