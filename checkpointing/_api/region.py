"""One call of a function, as a loop of one step."""

from collections.abc import Callable
from typing import Any

from .._engine.axis import Axis
from .._engine.loop import Settings
from .._engine.node import LoopNode
from .._errors import CheckpointError
from .._tree import flatten
from .launch import launch, make_loop, outside_dynamo


@outside_dynamo
def run_region(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    settings: Settings,
    node: type[LoopNode] = LoopNode,
) -> Any:
    def step(arguments: Any, _: None) -> tuple[Any, None]:
        before = flatten(arguments)
        result = fn(*arguments[0], **arguments[1])
        # A container of tensors is rebuilt on the way in, so the caller would miss the change.
        if arguments[0] is not args and _changed(before.tensors, flatten(arguments).tensors):
            raise CheckpointError(
                "the function puts other tensors into a container that it was passed (a cache, "
                "say), but it was passed a copy. Build a new container and return it."
            )
        return result, None

    loop = make_loop(fn, step, flatten(None), Axis(1), settings)
    return launch(loop, (args, kwargs), node=node)[0]


def _changed(before: list[Any], after: list[Any]) -> bool:
    return {id(tensor) for tensor in before} != {id(tensor) for tensor in after}
