"""Runs each block of steps for real, and replaces its graph with one `Recomputed` node."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from .._loop import scope
from .._loop.boundary.containers import replace_tensors
from .._loop.boundary.escaped import Escaped
from .._loop.forward import take_apart
from .._loop.loop import Loop
from .._loop.replay import Replay, running_steps
from .._restore.state import Snapshot
from .._tensors import read_only, storage_of
from .._torch.exchange import become, exchange
from .._torch.functorch import batched_by_every_vmap, has_graph, layers
from .._torch.modes import without_function_modes
from .._torch.objects import set_version, version
from .._tree import Nest, flatten
from .._tree.named import NamedObjects
from .._verify.events import Events
from .block_graph import BlockGraph
from .captures import CaptureMode, refusal
from .node import Call, Recomputed
from .savings import Savings, warn_of_ignored_options
from .steps import blocks_of, unobserved
from .transformed_steps import (
    Summary,
    TransformedSteps,
    differentiable,
    graph_of,
    tracked,
    versions_of,
)

_CAPTURED_TOO = "updates in place a state tensor that it also captures", "Read it from the state"


class _FirstRun(NamedTuple):
    """What a block has left once its graph is dropped. `results` are as in `TransformedSteps`."""

    steps: range
    state: Nest  # The next state, without its tensors.
    refilled: dict[int, Any]  # The containers that it shares with the previous state.
    bounds: tuple[int, int]  # Where among the results the `ys` start and stop.
    results: list[Tensor]
    # Maps each result that needs a node to the first result that is the same tensor.
    sources: dict[int, int]
    objects: dict[int, Tensor]  # Those first results, as the objects that the steps returned.
    written: list[int]  # The state tensors that were updated in place.
    viewed: list[int]  # Of the others, those whose copies have views among the results.
    aliased: set[Any]  # The memory that several of the results lie on, or a captured tensor.
    reached: set[int]  # See `CaptureMode.walk`.
    read: set[int]  # The first results that the steps have computed something else from.
    escaped: Escaped
    summary: Summary | None
    graph: BlockGraph | None


class TransformedPass:
    """The forward pass of one loop under `torch.func`. It can be used once."""

    def __init__(self, loop: Loop) -> None:
        self._loop = dataclasses.replace(loop, xs=scope.with_proxies(loop.xs))
        self._replays: list[Replay] = []
        self._attached: list[TransformedSteps] = []
        self._savings = Savings()
        # What the body can name is not copied into the state, so that it keeps its identity.
        with unobserved():
            self._named = {id(item): item for item in NamedObjects([loop.body]).items}
        # An update of this memory would, in the plain loop, also reach an earlier state or `y`.
        self._shared: weakref.WeakSet[Any] = weakref.WeakSet()

    def run(self, carry: Any) -> tuple[Any, list[Tensor]]:
        loop, pieces = self._loop, []
        if loop.block.items is not None:
            loop.block.items.keep()
        try:
            with loop.progress_bar("forward", loop.known_length) as advance_bar:
                for steps, xs in self._blocks():
                    carry, ys, done = self._checkpoint(carry, xs, steps)
                    pieces += [ys] if ys else []
                    advance_bar(done)
                    if done < len(steps):
                        break
            loop.block.stacker.finish()
        except BaseException as error:
            with unobserved():
                for replay in reversed(self._replays):
                    replay.state.after_failure(error)
            # A tensor that the body has kept makes a cycle that the collector cannot see.
            for attached in self._attached:
                vars(attached).clear()
            raise
        if loop.block.items is not None:
            loop.block.items.finish()
        if self._attached:
            warn_of_ignored_options(loop)
        return carry, loop.block.stacker.unite(pieces)

    def _blocks(self) -> Iterator[tuple[range, list[Tensor]]]:
        """Without a known length each block is a step longer, so memory still grows as √T."""
        loop, settings, length = self._loop, self._loop.settings, self._loop.known_length
        size = settings.block_size
        if length is None:
            start = 0
            for count in itertools.repeat(size) if size else itertools.count(1):
                if not (steps := range(start, min(start + count, loop.axis.length or sys.maxsize))):
                    return
                yield steps, []
                start = steps.stop
        assert length is not None
        if settings.checkpoints:
            size = -(-length // settings.checkpoints)
        blocks = blocks_of(length, size)
        windows = [loop.axis.divide(x, list(map(len, blocks))) for x in loop.xs]
        for number, steps in enumerate(blocks):
            yield steps, [x[number] for x in windows]

    def _checkpoint(
        self, carry: Any, xs: list[Tensor], steps: range
    ) -> tuple[Any, list[Tensor], int]:
        """Returns the next carry, the `ys`, and the number of steps that have run."""
        state, containers, _ = take_apart(carry)
        # A copy would be no leaf, and autograd lets no step update a leaf in place.
        kept = [t for t in state.tensors if id(t) in self._named or (t.requires_grad and t.is_leaf)]
        held = versions_of(kept)
        values, state = state.structure.values(), state.holding(set(map(id, kept)))
        with unobserved():
            self._replays.append(replay := Replay(self._loop, values))
            replay.state.adopt(values)
        captures, log, versions = CaptureMode(), scope.StepLog(), versions_of(xs)
        captures.allow([*state.tensors, *xs])
        with running_steps(dataclasses.replace(scope.current(), log=log)):
            first = self._run_steps(state, containers, xs, steps, captures)
        if any(version(tensor) != then for tensor, then in held):
            raise refusal(*_CAPTURED_TOO)
        with unobserved():
            replay.state.finish()
        if (outer := scope.current().log) is not None:
            outer.has_surrogate |= log.has_surrogate
        results, (first_y, first_copy) = list(first.results), first.bounds
        if first.sources:
            attached = self._attach(state, xs, versions, first, captures, log.has_surrogate)
            aliases = [i for i in attached if storage_of(results[i]) in first.aliased]
            attached.update({index: read_only(attached[index]) for index in aliases})
            attached |= {i: t for i, t in first.objects.items() if exchange(t, attached[i])}
            results = [attached.get(first.sources.get(i, -1), t) for i, t in enumerate(results)]
        # The caller's own tensor gets what was done in place to the copy that stood for it.
        own = dict(zip(map(id, results[first_copy:]), state.tensors))
        for index in first.written:
            state.tensors[index].copy_(results[first_copy + index])
            _set_version(state.tensors[index], version(first.results[first_copy + index]))
        results = [own.get(id(result), result) for result in results]
        carry = first.state.into(first.refilled, results[:first_y])
        return carry, results[first_y:first_copy], len(first.steps)

    def _run_steps(
        self,
        state: Nest,
        containers: list[Any],
        xs: list[Tensor],
        steps: range,
        captures: CaptureMode,
    ) -> _FirstRun:
        """The steps work on copies, since the node saves the state's own tensors."""
        copies, kept = list[Any](), list[Any]()
        given, working = versions_of(state.tensors), [tensor.clone() for tensor in state.tensors]
        for copy, (_, count) in zip(working, given):
            _set_version(copy, count)
        shared = {n: c for n, c in enumerate(containers) if id(c) in self._named}
        versions, events, escaped = versions_of(working), Events(), Escaped(None, ())
        with _as_copies(state.tensors, working) as tensors, events.watching():
            flatten(carry := state.into(shared, tensors), open_modules=False, containers=copies)
            carry, ys, stop = self._call_block(carry, xs, steps, captures)
        after = flatten(carry, open_modules=False, containers=kept)
        captures.forget(tensors)
        lent = dict(zip(map(id, tensors), working))
        ys = [lent.get(id(y), y) for y in scope.with_proxies(ys)]
        after = after._replace(tensors=[lent.get(id(t), t) for t in scope.with_proxies(after[0])])
        originals = dict(zip(map(id, copies), containers))
        written = [i for i, (copy, then) in enumerate(versions) if version(copy) != then]
        self._check_writes(state.tensors, working, written, after.tensors)
        changed = {storage_of(state.tensors[index]) for index in written}
        changed.update(storage_of(t) for t, then in given if version(t) != then)
        if changed and any(storage_of(t) in changed for t in captures.outside()):
            raise refusal(*_CAPTURED_TOO)
        results, sources, firsts = [*after.tensors, *ys, *working], {}, dict[int, int]()
        untouched = {
            id(working[i]): state.tensors[i] for i in range(len(working)) if i not in written
        }
        with without_function_modes():
            for index, result in enumerate(results):
                if id(result) not in untouched and captures.has_made(result):
                    sources[index] = firsts.setdefault(id(result), index)
            nodes, reached = captures.walk([results[index] for index in firsts.values()])
            self._savings.note_graph(nodes, stop - steps.start)
            met = {edge for node in nodes for edge in node.next_functions if edge[0] is not None}
            read = {i for i in firsts.values() if (results[i].grad_fn, results[i].output_nr) in met}
        escaped.close_segment()
        memories = map(storage_of, {id(t): t for t in results}.values())
        summary = graph = None
        if sources and self._loop.settings.verify:
            summary = Summary.of(after, ys)
            inputs = [*enumerate([*state.tensors, *xs]), *((id(t), t) for t in captures.outside())]
            graph = graph_of([*after.tensors, *ys], inputs, captures.ownership, events)
        aliased = {memory for memory, n in collections.Counter(memories).items() if n > 1}
        viewed = [i for i, t in enumerate(working) if i not in written and storage_of(t) in aliased]
        aliased.update(map(storage_of, filter(has_graph, captures.outside())))
        values = [
            t.detach() if i in sources else untouched.get(id(t), t) for i, t in enumerate(results)
        ]
        if shared:
            made = {id(results[index]): results[index].detach() for index in sources}
            replace_tensors(shared.values(), made | untouched)
        objects = {i: t for i, t in enumerate([*after.tensors, *ys]) if sources.get(i) == i}
        objects = {i: t for i, t in objects.items() if exchange(t, t.detach())}
        return _FirstRun(
            steps=range(steps.start, stop),
            state=after._replace(tensors=[]),
            refilled={n: originals[id(c)] for n, c in enumerate(kept) if id(c) in originals},
            bounds=(len(after.tensors), len(after.tensors) + len(ys)),
            results=values,
            sources=sources,
            objects=objects,
            written=written,
            viewed=viewed,
            aliased=aliased,
            reached=reached,
            read=read,
            escaped=escaped,
            summary=summary,
            graph=graph,
        )

    def _call_block(
        self, carry: Any, xs: list[Tensor], steps: range, captures: CaptureMode
    ) -> tuple[Any, list[Tensor], int]:
        """Also returns the step at which it stopped."""
        block, condition, replay = self._loop.block, self._loop.condition, self._replays[-1]
        if condition is None:
            with self._learning(carry), captures.active():
                return *block.run_eagerly(carry, xs, steps.start, steps.stop), steps.stop
        pieces, draws, items = [], replay.condition_draws, block.items
        for step in steps:
            known = 0 if items is None else len(items.tensors)
            if not draws.evaluate(functools.partial(condition, carry)):
                break
            captures.expect(
                [] if items is None else scope.with_proxies(items.latest_tensors(known))
            )
            with self._learning(carry), captures.active():
                carry, ys = block.run_eagerly(carry, xs, step, step + 1)
            draws.after_step(step)
            pieces.append(ys)
        return carry, block.stacker.unite(pieces), steps.start + len(pieces)

    @contextlib.contextmanager
    def _learning(self, carry: Any) -> Iterator[None]:
        state = self._replays[-1].state
        with state.learning(), state.writes.observing(carry, may_be_new=True):
            yield

    def _check_writes(
        self, given: list[Tensor], working: list[Tensor], written: list[int], after: list[Tensor]
    ) -> None:
        memory = [storage_of(tensor) for tensor in given]
        if any(memory.count(memory[i]) > 1 or memory[i] in self._shared for i in written):
            raise refusal(
                "updates in place a state tensor that shares memory with another, or with a y",
                "Update it out of place",
            )
        copies = {storage_of(copy): original for copy, original in zip(working, memory)}
        views = [t for t in after if not any(t is copy for copy in working)]
        self._shared.update(m for m in map(storage_of, views) if m in copies)
        for of_y in map(storage_of, self._loop.block.stacker.latest):
            self._shared.add(copies.get(of_y, of_y))

    def _attach(
        self,
        state: Nest,
        xs: list[Tensor],
        x_versions: list[tuple[Tensor, int]],
        first: _FirstRun,
        captures: CaptureMode,
        has_surrogate: bool,
    ) -> dict[int, Tensor]:
        """The results that need a node, by their first index."""
        replay, returned = self._replays[-1], sorted(set(first.sources.values()))
        if any(version(x) != then for x, then in x_versions):
            raise refusal("updates its x in place", "Update a clone of it")
        with without_function_modes():
            captured = [pair for pair in captures.captured() if not any(pair[0] is x for x in xs)]
            self._savings.note_survivors(captures.survivors())
        inputs = [batched_by_every_vmap()]
        # The caller is free to update its own tensors after the loop.
        copied = first.written if first.steps.start else range(len(state.tensors))
        inputs += [t.clone() if i in copied else t for i, t in enumerate(state.tensors)]
        inputs += [*xs, *(tensor if before is None else before for tensor, before in captured)]
        only_read = [tensor for tensor, before in captured if before is None]
        only_read += [state.tensors[index] for index in first.viewed]
        lacks_a_graph = first.summary is not None and first.graph is None
        steps = TransformedSteps(
            loop=self._loop,
            steps=first.steps,
            replay=replay,
            structure=state.structure,
            snapshot=Snapshot(),
            captured=[tensor for tensor, _ in captured],
            given=list(map(weakref.ref, state.tensors)),
            reached=first.reached,
            escaped=first.escaped,
            written={id(tensor) for tensor, before in captured if before is not None},
            versions=x_versions + versions_of(only_read),
            tracked=differentiable(inputs) if lacks_a_graph else tracked(inputs),
            returned=returned,
            summary=first.summary,
            graph=first.graph,
        )
        self._attached.append(steps)
        self._savings.note_inputs(inputs, state, first.steps.stop)
        values = [first.results[index] for index in returned]
        call = Call(steps, len(inputs), has_surrogate, graph=first.graph)
        results = Recomputed.apply(call, *inputs, *values)
        with without_function_modes():
            if (node := next(filter(None, (t.grad_fn for t in results)), None)) is not None:
                first.escaped.finish(
                    (), node, {n for n, i in enumerate(returned) if i in first.read}
                )
        if lacks_a_graph and steps.graph is None:  # Forward mode has replayed the steps already.
            steps([tensor.detach() for tensor in inputs])
        return dict(zip(returned, results))


def _set_version(tensor: Tensor, count: int) -> None:
    """A `y` is watched by its version, which must not change as a tensor stands for its copy."""
    with unobserved():
        set_version(layers(tensor)[-1], count)


@contextlib.contextmanager
def _as_copies(tensors: list[Tensor], copies: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yields `copies`, for which `tensors` stand meanwhile, as a body may know them by identity."""
    lent = list(copies)
    replaced = become(lent, dict(enumerate(tensors)))
    try:
        yield lent
    finally:
        for index, copy in replaced.items():
            exchange(tensors[index], copy)
