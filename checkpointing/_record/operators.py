"""What recording needs to know of an operator. The compiler's tracer uses it too."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.objects import native_call, schema_of

# These return memory that something else is meant to fill.
_UNINITIALISED = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
)
# In a custom Function, these often make the buffer that an extension's kernel then adds to.
_BUFFERS = frozenset({"zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full", "clone"})
# These write to their first argument without reading it.
_OVERWRITES = frozenset(
    {"copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_", "random_", "exponential_"}
)
_CHANGES_NO_VALUES = frozenset({"_unsafe_view", "_local_scalar_dense", "record_stream", "set_"})
# Their dropout draws from a buffer of the library's own, which no generator's state restores.
_HIDDEN_STATE = frozenset({"_cudnn_rnn", "miopen_rnn", "_cudnn_init_dropout_state"})
# An operator with one of these in its name may choose its kernel by a global flag.
_FLAGGED = ("conv", "mm", "rnn", "attention", "index", "scatter", "cudnn", "mkldnn")


class Operator(NamedTuple):
    """The facts about one operator. `written` lists arguments by position and name."""

    op: Any
    call: Callable[..., Any]
    name: str
    positions: Mapping[str, int]  # The position of each argument, by its name.
    is_view: bool = False  # It changes no values and makes no storage.
    written: tuple[tuple[int, str], ...] = ()
    overwrites: bool = False  # It does not read what it writes to.
    is_uninitialised: bool = False
    may_make_a_buffer: bool = False
    is_random: bool = False
    is_flagged: bool = False
    has_indices: bool = False  # Its second result says where the elements of its first came from.
    why_kept: str | None = None  # Why it must never run again, as the report words it.

    def argument(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What it is given for the argument of that name, or None."""
        position = self.positions.get(name, len(args))
        return args[position] if position < len(args) else kwargs.get(name)

    def written_tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Tensor]:
        for position, name in self.written:
            # Batch norm writes to its statistics only in training.
            if name.startswith("running_") and self.argument("training", args, kwargs) is False:
                continue
            value = args[position] if position < len(args) else kwargs.get(name)
            for item in value if isinstance(value, (list, tuple)) else (value,):
                tensors = item if isinstance(item, list) else (item,)
                yield from (tensor for tensor in tensors if isinstance(tensor, Tensor))

    def draws(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if not self.is_random:
            return False
        if "attention" in self.name:  # It is tagged as random for its dropout, usually off.
            return bool(self.argument("dropout_p", args, kwargs))
        return self.argument("train", args, kwargs) is not False


known: dict[int, Operator] = {}  # Keyed by the operator's id, since its own hash is slow.


def describe(op: Any) -> Operator:
    if id(op) not in known:
        known[id(op)] = _describe(op)
    return known[id(op)]


def _describe(op: Any) -> Operator:
    if (schema := schema_of(op)) is None:
        return Operator(op, op, op.name(), {}, why_kept="results of higher-order operators")
    namespace, _, name = schema.name.partition("::")
    arguments, why_kept = list(enumerate(schema.arguments)), None
    written = [(i, a.name) for i, a in arguments if a.is_write]
    if "c10d" in namespace or namespace == "fsdp":
        why_kept = "results of collectives"
        if namespace == "c10d" and name.endswith("_"):  # These do not declare their writes.
            written = [(i, a.name) for i, a in arguments if "Tensor" in str(a.type)]
    elif namespace != "aten":
        why_kept = "results of custom operators"
    elif name in _HIDDEN_STATE or name.startswith("resize"):
        why_kept = f"results of {name}"
    elif name == "lift_fresh":
        why_kept = "tensors made from Python or NumPy data"
    elif "batch_norm" in name and "backward" not in name:  # Nor do most of these.
        written = [(i, a.name) for i, a in arguments if a.name.startswith("running_")]
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or name in _CHANGES_NO_VALUES
    return Operator(
        op,
        native_call(op),
        name,
        {a.name: i for i, a in arguments},
        is_view=(is_view and why_kept is None) or namespace in ("profiler", "prim"),
        written=tuple(written),
        overwrites=name in _OVERWRITES
        or (len(written) == 1 and schema.arguments[written[0][0]].is_out),
        is_uninitialised=name in _UNINITIALISED,
        may_make_a_buffer=name in _BUFFERS,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        is_flagged=any(word in name for word in _FLAGGED),
        has_indices=any(result.name == "indices" for result in schema.returns)
        or "with_indices" in name,
        why_kept=why_kept,
    )
