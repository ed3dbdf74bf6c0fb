"""The facts about one operator, from its schema and, where that is silent, from its name."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.functorch import has_graph
from .._torch.library import declares_effects, has_fake_kernel
from .._torch.objects import native_call, schema_of
from .contents import Contents, KernelBuffer, Uninitialised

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
_CHANGES_NO_VALUES = frozenset({"_unsafe_view", "record_stream", "set_"})
_CHANGES_NO_VALUES |= {"_has_compatible_shallow_copy_type"}  # Assigning to `.data` calls this.
# Their dropout draws from a buffer of the library's own, which no generator's state restores.
_HIDDEN_STATE = frozenset({"_cudnn_rnn", "miopen_rnn", "_cudnn_init_dropout_state"})
# An operator with one of these in its name may choose its kernel by a global flag.
_FLAGGED = ("conv", "mm", "rnn", "attention", "index", "scatter", "cudnn", "mkldnn")
# After the first, the results of an operator with one of these in its name may be partly unwritten.
_WORKSPACES = ("rnn", "lstm", "gru", "attention", "batch_norm", "embedding_bag", "_loss", "log_sig")
_TRAINING_FLAGS = ("training", "use_input_stats")
# These update running statistics although they have no `training` argument.
_ALWAYS_TRAINING = ("with_update", "update_stats", "gather_stats")
_ASSIGNMENTS = ("__setitem__", "__iand__", "__ior__", "__ixor__", "__ipow__", "__ifloordiv__")
_FUSED_RNNS = ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn")
_COLLECTIVES = ("c10d", "fsdp", "symm_mem", "_dtensor")  # A namespace of theirs has one of these.
_PLAIN_DATA = frozenset(
    {"Tensor", "int", "SymInt", "float", "bool", "str", "number", "complex", "Device"}
    | {"List", "Optional"}
)
_HIGHER_ORDER = "results of higher-order operators"


class Operator(NamedTuple):
    """The facts about one operator. Arguments are given by position, and -1 stands for none."""

    op: Any
    call: Callable[..., Any]
    name: str
    names: tuple[str, ...] = ()  # The name of each argument.
    positional: int = 0  # The arguments after this many are keyword-only.
    is_builtin: bool = False  # It is one of ATen's own.
    is_view: bool = False  # It changes no values and makes no storage.
    reads_a_number: bool = False  # It counts as a view, but it does read the tensor, for `item`.
    written: tuple[int, ...] = ()  # With `is_view`, only their shapes and versions change.
    overwrites: bool = False  # It does not read what it writes to.
    statistics: tuple[int, ...] = ()  # It updates these, and no result depends on them,
    training: int = -1  # unless this argument is false.
    non_blocking: int = -1  # A replay sets this to false: it has no record of the program's waits.
    contents: Contents | None = None  # This is set if its result is yet to be filled.
    contents_in_function: Contents | None = None  # The same, inside a custom Function.
    gathers: bool = False  # Its result is a copy of a list of tensors.
    scatters: bool = False  # It writes to the rows that an index names.
    is_random: bool = False
    is_opaque: bool = False  # It is not PyTorch's own, and is replayed on its maker's word.
    has_effects: bool = False  # A call that makes this call must never run again either.
    is_blank: bool = False  # Elements of its result may be uninitialised.
    leaves_gaps: bool = False  # A result may have unwritten bytes between or after its elements.
    is_flagged: bool = False
    has_workspace: bool = False  # Its results after the first cannot be verified.
    why_kept: str | None = None  # Why it must never run again, as the report words it.

    @property
    def has_repeater(self) -> bool:
        """Whether a replay may take more than calling it again."""
        return self.is_random or self.leaves_gaps

    @property
    def is_fused_rnn(self) -> bool:
        return self.name.startswith(_FUSED_RNNS)

    def argument(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What it is given for the argument of that name, or None."""
        position = self.names.index(name) if name in self.names else len(args)
        return args[position] if position < len(args) else kwargs.get(name)

    def written_tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Tensor]:
        for position in self.written + self.statistics * self.is_training(args, kwargs):
            yield from tensors_among(self.argument(self.names[position], args, kwargs))

    def is_training(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return self.training < 0 or bool(self.argument(self.names[self.training], args, kwargs))

    def draws(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if not self.is_random:
            return False
        if "attention" in self.name:  # It is tagged as random for its dropout, usually off.
            return bool(self.argument("dropout_p", args, kwargs))
        return self.argument("train", args, kwargs) is not False

    def in_order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """All of its arguments by position, with the defaults filled in."""
        rest = schema_of(self.op).arguments[len(args) :] if self.names else []
        return [*args, *(kwargs.get(a.name, a.default_value) for a in rest)]

    def call_in_order(self, arguments: Sequence[Any]) -> Any:
        keywords = zip(self.names[self.positional :], arguments[self.positional :])
        return self.call(*arguments[: self.positional], **dict(keywords))


def flat_results(returned: Any) -> list[Any]:
    """What an operator has returned, with the items of its lists in their place."""
    if not isinstance(returned, (tuple, list)):
        return [returned]
    return [item for part in returned for item in flat_results(part)]


def tensors_among(items: Any) -> list[Tensor]:
    """The tensors among a call's arguments or results."""
    tensors = []
    for item in items if isinstance(items, (tuple, list)) else (items,):
        if isinstance(item, Tensor):
            tensors.append(item)
        elif isinstance(item, (tuple, list)):
            tensors += tensors_among(item)
    return tensors


def has_statistics(name: str) -> bool:
    """Whether the operator, torch function or autograd node of that name has running statistics."""
    return re.search(r"(batch|instance)_?norm", name, re.IGNORECASE) is not None


def written_by_function(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """What a torch function may write to. It has no schema, so this follows PyTorch's naming."""
    if name in _ASSIGNMENTS or (name[-1:] == "_" and name[-2:] != "__"):
        return tensors_among(args[:1])
    if "_norm" in name and has_statistics(name):
        return [t for t in tensors_among([*args, *kwargs.values()]) if not has_graph(t)]
    return tensors_among(kwargs["out"]) if "out" in kwargs else []


_known: dict[int, Operator] = {}  # This is keyed by the operator's id, since its own hash is slow.


def describe(op: Any) -> Operator:
    if id(op) not in _known:
        _known[id(op)] = _describe(op)
    return _known[id(op)]


def describe_by_name(name: str, overload: str) -> Operator:
    """`name` is such as "aten::add". The native recorder asks by this."""
    namespace, _, short = name.partition("::")
    family = getattr(getattr(torch.ops, namespace), short)
    return describe(getattr(family, overload or "default"))


def _describe(op: Any) -> Operator:
    if (schema := schema_of(op)) is None:
        return Operator(op, op, op.name(), why_kept=_HIGHER_ORDER, has_effects=True)
    namespace, _, name = schema.name.partition("::")
    names = tuple(argument.name for argument in schema.arguments)
    positional = sum(not argument.kwarg_only for argument in schema.arguments)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    common = Operator(op, native_call(op), name, names, positional, is_random=is_random)
    written = tuple(i for i, argument in enumerate(schema.arguments) if argument.is_write)
    if namespace == "aten":
        return _describe_aten(common, schema, written)
    if namespace in ("profiler", "prim"):
        return common._replace(is_view=True, written=written)
    if any(word in namespace for word in _COLLECTIVES):
        if namespace == "c10d" and name.endswith("_"):  # These do not declare their writes.
            written = tuple(i for i, a in enumerate(schema.arguments) if "Tensor" in str(a.type))
        return common._replace(written=written, has_effects=True, why_kept="results of collectives")
    # A generator, a process group or any other object has a state that a replay cannot restore.
    has_effects = declares_effects(op) or not all(map(_is_plain_data, schema.arguments))
    if namespace != "checkpointing" and (has_effects or not has_fake_kernel(op)):
        why = "results of custom operators that have effects or no fake kernel"
        return common._replace(written=written, has_effects=has_effects, why_kept=why)
    return common._replace(written=written, is_opaque=True, leaves_gaps=True, is_flagged=True)


def _describe_aten(common: Operator, schema: Any, written: tuple[int, ...]) -> Operator:
    op, name, names = common.op, common.name, common.names
    statistics, why_kept = _statistics(name, names), _why_kept(name)
    # `record_stream` declares a write that it does not make.
    written = tuple(i for i in written if i not in statistics and name != "record_stream")
    reads_a_number = name == "_local_scalar_dense"
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or name in _CHANGES_NO_VALUES
    training = [names.index(flag) for flag in _TRAINING_FLAGS if statistics and flag in names]
    uninitialised = Uninitialised() if name in _UNINITIALISED else None
    return common._replace(
        is_builtin=True,
        is_view=(is_view or reads_a_number) and why_kept is None,
        reads_a_number=reads_a_number,
        written=written,
        overwrites=name in _OVERWRITES
        or (len(written) == 1 and schema.arguments[written[0]].is_out),
        statistics=statistics,
        training=training[0] if training else -1,
        non_blocking=names.index("non_blocking") if "non_blocking" in names else -1,
        contents=uninitialised,
        contents_in_function=KernelBuffer() if name in _BUFFERS else uninitialised,
        gathers=name in ("cat", "stack"),
        scatters=name in ("index_put_", "index_copy_"),
        has_effects=name in _HIDDEN_STATE or name == "_print",
        leaves_gaps=name == "_grouped_mm",
        is_blank=name in _UNINITIALISED or "_grouped_mm" in name,
        is_flagged=any(word in name for word in _FLAGGED),
        has_workspace=any(word in name for word in _WORKSPACES),
        why_kept=why_kept,
    )


def _is_plain_data(argument: Any) -> bool:
    return _PLAIN_DATA.issuperset(re.findall(r"[\w.]+", str(argument.type)))


def _statistics(name: str, names: tuple[str, ...]) -> tuple[int, ...]:
    """Batch norm's running statistics, whose update most of its schemas do not declare."""
    if not has_statistics(name) or "backward" in name or "functional" in name:
        return ()
    if set(names).isdisjoint(_TRAINING_FLAGS) and not any(
        word in name for word in _ALWAYS_TRAINING
    ):
        return ()
    return tuple(i for i, argument in enumerate(names) if argument.startswith("running_"))


def _why_kept(name: str) -> str | None:
    if name == "lift_fresh":
        return "tensors made from Python or NumPy data"
    # A scaled grouped product leaves the rows after its last group unwritten.
    if name in _HIDDEN_STATE or name.startswith(("resize", "_scaled_grouped_mm")):
        return f"results of {name}"
    return None
