"""Describes an autograd graph in a few numbers, so that a replay's graph can be compared with it.

Equal values do not mean an equal graph: `detach`, a hook, a straight-through estimator and an
adapter that starts at zero change only the gradient.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._torch.graph import Edge, Node, Ownership
from .compare import REMEDIES
from .constants import Constants, reduce_constants
from .events import Events
from .listed import Differences
from .nodes import CONVOLVES, COPIES, FLAG_BITS, GRAPH_VARIES, INPUTS_VARY, UPDATES_A_VIEW
from .readings import Reader
from .trace import Tag, Tracer, Views, edges_to

_Token = tuple[int, int, int, int]  # The four words of an edge in a trace.
_ANY_KIND = 0
_OTHER_OPERATIONS = "has other operations or other inputs"
OTHER_CONSTANTS = "has other hooks, or other constants for its backward"
OTHER_CONSTANTS_FROM = f"{OTHER_CONSTANTS}, or one of the next steps has"


class Structure(NamedTuple):
    """All that a trace says. Its hashes grow stricter from `tree` to `sources`."""

    # A hash of the graph unfolded into a tree, which does not depend on which nodes are shared. It
    # is None if the graph may rightly vary.
    tree: int | None
    connections: int  # A hash of the edges, without the kinds of the nodes.
    kinds: bytes  # A byte for each node. It is `_ANY_KIND` where a boundary would change the kind.
    aliasing: int  # A hash of which given tensors are the same, which depends on the boundaries.
    sources: int  # A hash of the output or the given tensor that each edge leads to.
    sharing: int  # This is `aliasing` without regard to which of the given tensors are exits.
    places: tuple[int, ...]  # For each edge to an input, its place among the given ones, or -1.
    is_exit: bytes  # A byte for each edge to an input of the step.
    has_convolution: bool
    has_calls: bool  # Whether compiled calls stand for their nodes in all the above.
    expanded: int | None  # The tree of the nodes themselves, if no boundary can change it.
    whole: int | None  # A hash of the whole trace, unless it has a compiled node.
    inner: int | None = 0  # A hash of the trees of the loops that have run inside the step.

    @classmethod
    @functools.lru_cache(8)  # The trace of a step's compiled calls is taken anew in every step.
    def of(cls, trace: bytes) -> "Structure":
        views, count, *words = memoryview(trace).cast("q").tolist()
        given, tokens = words[:count], list(zip(*[iter(words[count:-1])] * 4))
        nodes = [word for tag, _, word, _ in tokens if tag == Tag.NODE]
        inputs = [(place, is_exit) for tag, _, place, is_exit in tokens if tag == Tag.INPUT]
        may_vary = is_compiled = any(word & GRAPH_VARIES for word in nodes)
        if views and any(word & UPDATES_A_VIEW for word in nodes):
            may_vary |= views == Views.TIED or _may_differentiate_an_update(tokens)
        any_kind = UPDATES_A_VIEW if views else 0
        kinds = [_ANY_KIND if word & any_kind else 1 + (word >> FLAG_BITS) % 255 for word in nodes]
        edges = [(t[0], t[3] if t[0] == Tag.NODE else t[2] * (t[0] == Tag.SEEN)) for t in tokens]
        # One of our loops numbers its outputs by which results are the same tensor.
        outputs = [] if any(w & INPUTS_VARY for w in nodes) else [token[1] for token in tokens]
        # A replay may reach a captured tensor through a proxy, while the state holds the original.
        places = [-1 if is_exit else place for place, is_exit in inputs]
        tree = None if may_vary else _tree_of(tokens)
        return cls(
            tree=tree,
            connections=hash(tuple(edges)),
            kinds=bytes(kinds),
            aliasing=hash(tuple(given)),
            sources=hash((*outputs, *places)),
            sharing=hash(tuple([word >> 1 for word in given])),
            places=tuple([place for place, _ in inputs]),
            is_exit=bytes(is_exit for _, is_exit in inputs),
            has_convolution=any(word & CONVOLVES for word in nodes),
            has_calls=False,
            expanded=None if _ANY_KIND in kinds else tree,
            whole=None if is_compiled else hash((tuple(given), *tokens)),
        )

    def in_place_of(self, of_nodes: "Structure") -> "Structure":
        """This is of a trace that lists compiled calls, and that is of the same graph's nodes."""
        return self._replace(has_calls=True, expanded=of_nodes.expanded)

    def check(self, replayed: "Structure", step: int, hint: str = "") -> None:
        """Refuses other kinds of node, or other connections between them."""
        for then, now in ((self.expanded, replayed.expanded), (self.inner, replayed.inner)):
            if then != now and None not in (then, now):
                raise other_graph(step, _OTHER_OPERATIONS, hint)
        if self.tree == replayed.tree or not self._is_comparable_with(replayed):
            return
        pairs = list(zip(self.kinds, replayed.kinds))
        if not (
            self.connections == replayed.connections
            and any(_ANY_KIND in pair for pair in pairs)
            and all(pair[0] == pair[1] or _ANY_KIND in pair for pair in pairs)
        ):
            raise other_graph(step, _OTHER_OPERATIONS, hint)

    def lines_up_with(self, other: "Structure") -> bool:
        """Whether the two traces list their inputs in the same order. `check` has passed."""
        return self._is_comparable_with(other) and self.connections == other.connections

    def has_the_order_of(self, other: "Structure") -> bool:
        """Whether the two traces list their constants in the same order. `check` has passed."""
        return self.lines_up_with(other) or (self.whole is not None and self.whole == other.whole)

    def _is_comparable_with(self, other: "Structure") -> bool:
        # A call is not seen in the step that first imports PyTorch's compiler.
        return None not in (self.tree, other.tree) and self.has_calls == other.has_calls

    def check_sources(self, replayed: "Structure", step: int) -> None:
        """The two line up. An update of a view leads to its base, which is no given tensor."""
        if _ANY_KIND in self.kinds + replayed.kinds or self.sharing != replayed.sharing:
            return
        if self.aliasing == replayed.aliasing:
            differs = self.sources != replayed.sources
        else:  # The replay has a copy of a tensor that the forward pass was given itself.
            differs = any(a != b and min(a, b) >= 0 for a, b in zip(self.places, replayed.places))
        if differs:
            raise other_graph(step, "uses its inputs in another order")


class Signature(NamedTuple):
    """What a replay of steps that no `GraphWalker` sees must reproduce of their graph."""

    structure: Structure
    constants: Constants

    @classmethod
    def of(
        cls,
        results: Sequence[Tensor | None],
        ownership: Ownership,
        *,
        inputs_are_views: bool = False,
        with_constants: bool = True,
    ) -> "Signature":
        """A result that needs no gradient is given as None."""
        views = Views.TIED if inputs_are_views else Views.NONE
        tracer = Tracer(ownership, ownership, views=views, reads_constants=with_constants)
        return traced(results, tracer)[0].read(results)

    def read(self, results: Sequence[Tensor | None]) -> "Signature":
        """Reads the tensors that it lists, and lets go of them."""
        reader = Reader()
        listed = reader.read(self.constants.listed, [t for t in results if t is not None])
        reader.flush()
        return self._replace(constants=self.constants._replace(listed=listed))

    def check(
        self, replayed: "Signature", step: int, rounding: torch.dtype | None = torch.bfloat16
    ) -> None:
        """`rounding` is as in `Comparison`."""
        self.structure.check(replayed.structure, step)
        if self.structure.lines_up_with(replayed.structure):
            self.structure.check_sources(replayed.structure, step)
        if self.structure.has_the_order_of(replayed.structure):
            differences = Differences(rounding)
            if differences.differ(self.constants, replayed.constants):
                raise other_graph(step, OTHER_CONSTANTS)
            differences.leave_to_backward(lambda: other_graph(step, OTHER_CONSTANTS_FROM))


def traced(results: Sequence[Tensor | None], tracer: Tracer) -> tuple[Signature, list[Edge]]:
    """The signature of what `tracer` finds under `results`, and its exits."""
    exits = tracer.follow(edges_to(results))
    constants = reduce_constants(tracer.constants, [t for t in results if t is not None])
    return Signature(Structure.of(tracer.trace(0)), constants), exits


def has_compiled_call(nodes: Sequence[Node], events: Events) -> bool:
    """A call that no result depends on, as for a log, may be made in one pass only."""
    return bool(events.calls) and any(map(events.call_of, nodes))


def with_inner_loops(
    structure: Structure, constants: Constants, digests: Sequence[Any]
) -> tuple[Structure, Constants]:
    """Each digest has a hash of one loop's trees, or None, and the sum of its constants."""
    trees = tuple(tree for tree, _ in digests)
    for index, (tree, of_loop) in enumerate(digests, 1):
        constants = constants.plus(of_loop if tree is not None else Constants(readable=1), index)
    return structure._replace(inner=None if None in trees else hash(trees)), constants


def other_graph(step: int, difference: str, hint: str = "") -> CheckpointError:
    return CheckpointError(
        f"replaying step {step} gave a different autograd graph than the forward pass: it "
        f"{difference}. {hint}The body depends on something that has changed since, such as a "
        "dict entry, an attribute or a counter outside the state, or it draws from a generator "
        f"that was not restored. {REMEDIES}"
    )


def _tree_of(tokens: Sequence[_Token]) -> int:
    hashes: list[int] = []  # There is one for each node, by its number in the trace.
    roots: list[int] = []
    # These are the nodes with edges still to come: number, word, edges, and the hashes below.
    open_nodes: list[tuple[int, int, int, list[int]]] = [(-1, 0, -1, roots)]
    for tag, _, detail, count in tokens:
        if tag == Tag.NODE:
            open_nodes.append((len(hashes), detail, count, []))
            hashes.append(0)
        else:
            open_nodes[-1][3].append(hashes[detail] if tag == Tag.SEEN else tag)
        while len(open_nodes[-1][3]) == open_nodes[-1][2]:
            number, word, _, below = open_nodes.pop()
            hashes[number] = hash((word, frozenset(below) if word & INPUTS_VARY else tuple(below)))
            open_nodes[-1][3].append(hashes[number])
    return hash(tuple(roots))


def _may_differentiate_an_update(tokens: Sequence[_Token]) -> bool:
    """The backward of a view's update copies a gradient into a new tensor, and adds more nodes."""
    return any(
        token[0] == Tag.NODE and token[2] & COPIES and following[0] == Tag.NO_EDGE
        for token, following in itertools.pairwise(tokens)
    )
