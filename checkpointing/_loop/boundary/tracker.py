"""Takes the state across the forward pass's boundaries, and finds the inputs of the loop's node."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from ..._torch.exchange import become
from ..._torch.graph import Node, edge_of
from ..._torch.hook_tables import hooks_so_far, unwatched_retain_grad
from ..._torch.objects import tensor_hooks
from ..._tree import Nest
from ..checkpoints import Checkpoints
from ..gradients import NodeInputs, NodeOutputs
from ..graph_walk import Graph, Walks
from ..loop import Loop
from ..segment import Lineage, Segment, Steps
from .captures import Captures
from .containers import CompiledContainers, SharedContainers, refuse_computed_keys, replace_tensors
from .crossing import Crossing
from .entry import History
from .escaped import Escaped
from .hooks import Hook, HookCollector
from .initial import InitialCarry, InitialReach
from .lineage import lineage_of
from .originals import Originals
from .readers import Readers, readers_after_static_steps, readers_of, refuse_partial_gradients
from .result_hooks import ResultHooks
from .retained import Retained, with_a_node_of_its_own
from .views import Tie, Views, tie


class Boundaries:
    """Opens and closes the segments of one forward pass. All that crosses goes through here.

    The tensors that steps compute cross as aliases (`entry`), which keep the ties between them
    (`lineage`, `views`) and their hooks (`hooks`, `retained`). All other tensors and the containers
    cross as they are (`crossing`), also into a replay (`originals`). The caller's own tensors are
    followed (`initial`). Whatever else a step's graph leads to has been captured (`captures`).
    """

    def __init__(
        self,
        loop: Loop,
        state: Nest,
        containers: list[Any],
        nearby: Mapping[int, Tensor],
        checkpoints: Checkpoints,
    ) -> None:
        self._loop = loop
        self.initial = initial = InitialCarry(state.tensors, nearby, checkpoints, loop.is_trial)
        aliased = {i: state.tensors[i] for i in initial.handles if i not in initial.direct}
        self.history = History([*aliased.values()], [x for x in loop.xs if x.requires_grad])
        self.captures = Captures(loop.body, nearby, self.history, initial.direct.values())
        self.originals = Originals(nearby, SharedContainers(loop.body))
        self.hooks, self.retained = HookCollector(), Retained(self.captures.ownership)
        self.escaped = Escaped(self.history, self.captures.foreign)
        self._last_hooks: dict[int, list[Hook]] = {}  # Those that the body has put on the state.
        self.first = Crossing(
            state,
            [index for index in initial.handles if index in initial.direct],
            dict(enumerate(containers)),
        )
        self._views = Views(aliased, self.captures.tensors)
        self._ties: list[Tie] = []
        self.objects: Mapping[int, Tensor] = {}  # The `Crossing.objects` that steps have made.
        self.joined: list[int] = []  # The results that are views of a base which is no result.
        self._reach = InitialReach(state.tensors, loop.block)
        self._compiled = CompiledContainers() if loop.settings.compile else None
        self._entered: Mapping[int, Any] = {}  # The containers that the open segment began with.
        self._crossing: Collection[int] = ()  # What would cross directly if it were closed now.
        self._has_kernels = False  # Whether the open segment began after the steps were compiled.
        self._hooks_before = hooks_so_far()
        # That of the initial state is not computed, as its graph may be long. See `InnerGradients`.
        self._lineage: Lineage | None = None
        self._readers: Readers = {}
        self._is_static = False
        if (items := loop.block.items) is not None:
            items.keep()
            self.captures.expect(items.tensors.values())

    def open(self, state: Crossing, start: int, recorded: range, walks: Walks) -> Segment:
        segment = Segment(state, start, recorded, walks, self.history, self._lineage)
        self._entered, self._crossing, self.objects = segment.containers, state.direct, {}
        self._has_kernels = self._compiled is not None and self._loop.block.static
        self.initial.enter(segment)
        self.hooks.enter(segment)
        self.retained.enter(segment)
        self._views.enter(segment)
        return segment

    def with_carried(self, segment: Segment, graph: Graph) -> Graph:
        """Adds what a segment's first step is given directly. A replay may be given copies."""
        if not (segment.direct and graph.steps and graph.steps[0].start == segment.start):
            return graph
        first, *others = graph.steps
        return graph._replace(steps=[first._replace(carried=segment.direct_edges), *others])

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        tensors, self._crossing = segment.state.tensors, self._direct(segment)
        self.captures.after_steps(steps, [edge_of(tensors[index]) for index in self._crossing])
        self.hooks.after_steps(segment)
        if self._loop.block.static and not self._is_static:  # No later step will be inspected.
            self._is_static, self._readers = True, readers_after_static_steps(segment)

    def peek(self, segment: Segment) -> Crossing:
        """The state of an open segment that has no graph, to be stored."""
        return Crossing(segment.state, self._crossing, segment.containers)

    def close(self, segment: Segment) -> Crossing:
        """The segment still has its graph. `after_release` follows when that is gone."""
        tensors, direct = segment.state.tensors, self._crossing
        # Static steps take no gradient that the first steps did not take.
        self._lineage = None if self._loop.block.static else lineage_of(tensors, segment.ownership)
        if not self._is_static and self._loop.known_length in (None, segment.stop):
            self._readers = readers_of(segment, self._lineage)
        containers = self._containers_after(segment)
        self._views.exit(segment, direct)
        self.initial.exit(segment)
        self.initial.note_writes(self._views.written)
        if hooks_so_far() != self._hooks_before:
            tables = enumerate(map(tensor_hooks, tensors))
            self._last_hooks = {index: list(table.values()) for index, table in tables if table}
        self.hooks.exit(segment)
        self.retained.exit(segment)
        self._reach.exit(segment)
        self.escaped.close_segment()
        state = segment.leave(direct, containers, keeps_objects=not self._has_kernels)
        self.objects = self.initial.follow(state.objects, segment)
        return state

    def after_release(self, state: Crossing) -> None:
        self.initial.release()
        self.captures.after_release({id(state.nest.tensors[index]) for index in state.direct})
        self.initial.forget(self.captures, self.history)

    def abandon(self) -> None:
        """The forward pass has failed."""
        self.initial.give_back()
        replace_tensors(self._entered.values(), self.initial.aliases())

    def node_inputs(self) -> NodeInputs:
        initial, unreached = self.initial, self._reach.unreached
        handles = {index: t for index, t in initial.handles.items() if index not in unreached}
        xs = {index: x for index, x in enumerate(self._loop.xs) if x.requires_grad}
        return NodeInputs(handles, xs, self.captures.tensors, [initial.origins[i] for i in handles])

    def computed(self, tensors: list[Tensor], direct: Collection[int]) -> list[int]:
        """The indices of those tensors of the final state that become outputs of the node."""
        self.initial.give_back()
        self._ties = self._views.ties(tensors, self.initial.rewritten())
        self.joined = [index for tie in self._ties if tie.base is None for index in tie.views]
        views = [index for tie in self._ties if tie.base is not None for index in tie.views]
        others = {*self.initial.untouched(), *direct, *views}
        return [i for i, tensor in enumerate(tensors) if tensor.requires_grad and i not in others]

    def hand_back(
        self, final: Crossing, tensors: list[Tensor], outputs: NodeOutputs, node: Node
    ) -> Any:
        """The final state around `tensors`, in the caller's own objects where it still has them."""
        for index in self.retained.in_state.intersection(outputs.state):
            tensors[index] = with_a_node_of_its_own(tensors[index])
        self.initial.write_back(tensors, lambda: self.node_inputs().tensors())
        tie(tensors, self._ties)
        become(tensors, self.objects)
        if node is not None:
            refuse_partial_gradients(node, self._readers, outputs)
            node.result_hooks = self._result_hooks(tensors, outputs, node)
        with unwatched_retain_grad():
            for index in self.retained.in_state:
                tensors[index].retain_grad()
        return final.nest.into(final.containers, tensors)

    def _result_hooks(self, tensors: list[Tensor], outputs: NodeOutputs, node: Node) -> ResultHooks:
        views = {index for tie in self._ties for index in tie.views}
        indices, own = views.union(outputs.state), set(outputs.state) - views
        # The gradient of these may be added to, or changed, inside the loop.
        inner = set(self._readers)
        if hooks_so_far() != self._hooks_before:
            inner |= own
        results = {index: tensors[index] for index in indices}
        deferring = () if self._compiled is not None and self._is_static else own
        return ResultHooks(node, results, inner, self._readers, self._last_hooks, deferring)

    def _direct(self, segment: Segment) -> list[int]:
        is_without_graph = not (segment.recorded or self._loop.block.needs_graph(segment.start))
        return segment.crossing_directly(has_kernels=self._has_kernels and is_without_graph)

    def _containers_after(self, segment: Segment) -> Mapping[int, Any]:
        """The containers that go on. One that has left the state gets its own tensors back."""
        before, after, self._entered = self._entered, segment.containers, {}
        if not (before or after):
            return after
        refuse_computed_keys(after.values(), self.captures.ownership)
        if self._compiled is not None and self._has_kernels:
            after = self._compiled.after_kernels(after)
        elif self._compiled is not None:
            self._compiled.after_eager_steps(before, after)
        self.originals.containers.among(after)
        if aliases := self.initial.aliases():
            staying = set(map(id, after.values()))
            replace_tensors([c for c in before.values() if id(c) not in staying], aliases)
        return after
