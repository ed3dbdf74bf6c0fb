"""Python numbers that change from step to step, such as a counter in the state.

The body is traced with a `Symbol` in place of each. Python's arithmetic on symbols is recorded as
formulas, which the host evaluates for every step. A result that meets a tensor is fed to the kernel
as one more of the `xs`. Any other use of a value is guarded: it must be the same in every step.
"""

import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._torch.modes import without_modes
from .graph_break import GraphBreak, Remedy
from .specs import map_nested

_ARITHMETIC = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"),
    *("lshift", "rshift", "and", "or", "xor"),
)
# These take a tensor without dimensions wherever they take a number.
_ELEMENTWISE = frozenset(
    {"add", "sub", "mul", "div", "truediv", "true_divide", "multiply", "divide", "subtract"}
    | {"pow", "remainder", "mod", "fmod", "floordiv", "floor_divide", "lerp", "where", "fill"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "masked_fill", "clamp", "clip", "clamp_min", "clamp_max"}
    | {"rsub", "rdiv", "rtruediv", "rpow", "rmod", "rfloordiv", "radd", "rmul", "setitem"}
    | {"iadd", "isub", "imul", "idiv", "itruediv", "ipow", "broadcast_tensors"}
)
# For each function that fills a new tensor, the position of the number.
_FACTORIES = {"scalar_tensor": 0, "full": 1, "full_like": 1, "new_full": 2}
_SCALES = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


def is_number(value: Any) -> bool:
    """Whether `value` is an int or a float, of Python's or of NumPy's."""
    kind = type(value)
    return kind in (int, float) or (kind.__module__ == "numpy" and isinstance(value, numbers.Real))


class Feed(NamedTuple):
    """A number that the kernel is given as a tensor."""

    slot: int
    dtype: torch.dtype
    device: torch.device


class Formulas:
    """The arithmetic of one step. Each input, constant and result has a slot."""

    def __init__(self) -> None:
        self.feeds: dict[Feed, Tensor] = {}  # Each has the tensor that stood for it in the trace.
        self.guards: list[GraphBreak] = []
        self.broken: dict[GraphBreak, None] = {}  # The guards that `evaluate` has seen fail.
        self._values: list[Any] = []
        self._inputs: list[int] = []
        self._operations: list[tuple[int, Callable[..., Any], list[int]]] = []

    def input(self, value: Any) -> "Symbol":
        self._inputs.append(self.slot(value))
        return Symbol(self, self._inputs[-1], value)

    def slot(self, value: Any) -> int:
        if type(value) is Symbol:
            return value.slot
        self._values.append(value)
        return len(self._values) - 1

    def apply(self, function: Callable[..., Any], *operands: Any) -> "Symbol":
        value = function(*(o.value if type(o) is Symbol else o for o in operands))
        slots = list(map(self.slot, operands))
        self._operations.append((self.slot(value), function, slots))
        return Symbol(self, self._operations[-1][0], value)

    def guard(self, symbol: "Symbol", use: str, remedy: Remedy) -> Any:
        """The value of `symbol`, which the trace is about to take for a constant."""
        self.guards.append(GraphBreak(use, remedy).located())
        self.apply(_require, symbol, symbol.value, self.guards[-1], self.broken)
        return symbol.value

    def feed(self, symbol: "Symbol", dtype: torch.dtype, device: torch.device) -> Tensor:
        if (feed := Feed(symbol.slot, dtype, device)) not in self.feeds:
            with without_modes():
                self.feeds[feed] = torch.tensor(symbol.value, dtype=dtype, device=device)
        return self.feeds[feed]

    def evaluate(
        self, counters: Sequence[Any], following: Sequence[int], items: Iterable[Any]
    ) -> tuple[Sequence[Any], list[list[Any]]]:
        """Runs a step for each item. Returns the last counters, and the values of each feed.

        The inputs are the counters and then, if there is one more, the item. `following` are the
        slots of the next step's counters.
        """
        values, inputs, sought = self._values.copy(), self._inputs, set(following)
        for slot, _, operands in reversed(self._operations):
            sought.update(operands if slot in sought else ())
        # Only what the next counters need is evaluated step by step, and the rest by columns.
        recurrence = [operation for operation in self._operations if operation[0] in sought]
        get, rows = values.__getitem__, []
        for item in items:
            rows.append(row := (*counters, item))
            for slot, value in zip(inputs, row):
                values[slot] = value
            for slot, function, operands in recurrence:
                values[slot] = function(*map(get, operands))
            counters = [*map(get, following)]
        table = [[value] * len(rows) for value in self._values]
        for slot, given in zip(inputs, zip(*rows)):
            table[slot] = list(given)
        errors = []
        for slot, function, operands in self._operations:
            table[slot] = []
            try:
                table[slot].extend(map(function, *(table[operand] for operand in operands)))
            except Exception as error:  # Later guards still see the steps before this one.
                errors.append(error)
        if errors:
            raise errors[0]
        columns = [(feed.slot, table[feed.slot]) for feed in self.feeds]
        for slot, column in columns:
            if set(map(type, column)) - {type(self._values[slot])}:
                raise CheckpointError(
                    "a number that the compiled body computes from a counter has changed its type, "
                    "as an integer's power does when the exponent turns negative. Compute it from "
                    "floats, or use compile=False."
                )
        return counters, [column for _, column in columns]


def _require(value: Any, expected: Any, guard: GraphBreak, broken: dict[GraphBreak, None]) -> None:
    if type(value) is not type(expected) or value != expected:
        broken[guard] = None


class Symbol:
    """Stands for a number. It is no subclass of `int`, so native code cannot read it unnoticed."""

    __slots__ = ("formulas", "slot", "value")

    def __init__(self, formulas: Formulas, slot: int, value: Any) -> None:
        self.formulas, self.slot, self.value = formulas, slot, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` takes it for the number."""
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # A probe for something that numbers lack is no use of the value.
        return getattr(self.fixed(f"as the owner of .{name}"), name)

    def fixed(self, how: str, remedy: Remedy = Remedy.TABLE) -> Any:
        return self.formulas.guard(self, f"uses a counter {how}", remedy)

    def like(self, tensor: Tensor) -> Tensor:
        """A tensor that gives the same result as the number does, in arithmetic with `tensor`."""
        with without_modes():
            dtype = torch.result_type(tensor, self.value)
        if dtype in (torch.float16, torch.bfloat16) and tensor.dim():
            dtype = torch.float32  # Eager kernels keep the number in single precision.
        elif dtype.itemsize < 4 and not dtype.is_floating_point:  # The number may not fit.
            self.fixed("with a tensor of small integers")
        return self.formulas.feed(self, dtype, tensor.device)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and all(map(_is_operand, operands)):
            result = self.formulas.apply(ufunc, *operands)
            return result if is_number(result.value) else result.fixed("in a comparison")
        return getattr(ufunc, method)(*with_values(operands, "in a NumPy function"), **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_with_symbols(func, args, kwargs or {})


def _is_operand(value: Any) -> bool:
    return type(value) in (Symbol, bool) or is_number(value)


def _arithmetic(function: Any, *, reflected: bool = False) -> Any:
    def method(self: Symbol, *others: Any) -> Any:
        if not all(map(_is_operand, others)):
            return NotImplemented
        return self.formulas.apply(function, *((*others, self) if reflected else (self, *others)))

    return method


def _comparison(function: Any) -> Any:
    def method(self: Symbol, other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented
        return self.formulas.apply(function, self, other).fixed("in a comparison")

    return method


def _conversion(function: Any, how: str) -> Any:
    return lambda self, *args: function(self.fixed(how), *args)


def _add_methods() -> None:
    methods = {"round": _arithmetic(round)}
    for name in (*_ARITHMETIC, "neg", "pos", "abs", "invert"):
        methods[name] = _arithmetic(getattr(operator, f"__{name}__"))
    for name in _ARITHMETIC:
        methods[f"r{name}"] = _arithmetic(getattr(operator, f"__{name}__"), reflected=True)
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        methods[name] = _comparison(getattr(operator, name))
    for function in (int, complex, hash, str, repr, format):
        methods[function.__name__] = _conversion(function, f"in {function.__name__}()")
    methods["float"] = lambda self: float(self.fixed("as a native float", Remedy.NUMBER))
    methods["index"] = _conversion(operator.index, "as a size or the index of a list")
    methods["bool"] = lambda self: self.formulas.apply(bool, self).fixed("as the test of an if")
    methods["divmod"] = lambda self, other: (self // other, self % other)
    methods["copy"] = methods["deepcopy"] = lambda self, *_: self
    for name, method in methods.items():
        setattr(Symbol, f"__{name}__", method)


_add_methods()


def traced_math(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Calls a function of the module `math`, which may be given symbols."""
    symbol = next((arg for arg in args if type(arg) is Symbol), None)
    return function(*args) if symbol is None else symbol.formulas.apply(function, *args)


def with_values(nest: Any, how: str) -> Any:
    """`nest` with the guarded value of each symbol."""
    return map_nested(lambda item: item.fixed(how) if type(item) is Symbol else item, nest)


def symbols_in(nest: Any) -> bool:
    return any(map(symbols_in, nest)) if type(nest) in (list, tuple) else type(nest) is Symbol


def from_list(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Calls `torch.tensor` or its like on a symbol, or on lists with symbols among the numbers."""
    how, elements = f"as an argument of {func.__name__}", list[Any]()

    def placeholder(item: Any) -> Any:
        elements.append(item)
        return type(item.value)(0) if type(item) is Symbol else item

    data = map_nested(placeholder, args[-1])
    if func.__name__ == "new" or not all(map(_is_operand, elements)) or kwargs.get("requires_grad"):
        return func(*with_values(args, how), **with_values(kwargs, how))
    made = func(*args[:-1], data, **kwargs)
    for index, item in enumerate(elements):
        if type(item) is Symbol:
            made.view(-1)[index].copy_(item.like(made))
    return made


def call_with_symbols(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a torch function. Its symbols become tensors where that gives the same result."""
    name, how = func.__name__.strip("_"), f"as an argument of {func.__name__}"
    if "fill_value" in kwargs:
        args, kwargs = (*args, kwargs["fill_value"]), {**kwargs}
        del kwargs["fill_value"]
    position = _FACTORIES.get(name, len(args))
    if position < len(args) and type(symbol := args[position]) is Symbol:
        args = (*args[:position], type(symbol.value)(0), *args[position + 1 :])
        made = func(*with_values(args, how), **with_values(kwargs, how))
        return made.copy_(symbol.like(made))
    if type(scale := kwargs.get(_SCALES.get(name, ""))) is Symbol and len(args) > 1:
        kwargs = {key: value for key, value in kwargs.items() if value is not scale}
        return func(args[0], args[1] * scale, *args[2:], **kwargs)
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if name in _ELEMENTWISE and tensors and not {"alpha", "out"} & kwargs.keys():
        like = tensors[-1 if name == "where" else 0]

        def convert(item: Any) -> Any:
            if name.startswith("cl") and is_number(item):  # `clamp` takes no mixture of bounds.
                return torch.full((), item, dtype=torch.result_type(like, item), device=like.device)
            return item.like(like) if type(item) is Symbol else item

        args, kwargs = list(map(convert, args)), {k: convert(v) for k, v in kwargs.items()}
    return func(*with_values(args, how), **with_values(kwargs, how))
