"""The loop's node under the names and signatures of two classic checkpointing Functions."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._loop.loop import Settings
from .._loop.node import LoopNode
from .._tree import flatten, leaves_of, nest_like
from .launch import launch, repeating
from .options import count, require_callable
from .region import run_as_loop


class GradientCheckpointBlock(LoopNode):
    """One block of steps that keeps only the state it starts from."""

    @classmethod
    def apply(
        cls, structure: Any, block_size: int, body_fn: Callable[[Any], Any], *flat_state: Any
    ) -> tuple[Any, ...]:
        """Applies `body_fn` `block_size` times, from flat leaves to flat leaves.

        `structure` is the state with None at each leaf. Leaves are in dm-tree's order.
        """
        require_callable(body_fn, "body_fn")
        steps = count(block_size, "block_size")
        if (expected := len(leaves_of(structure))) != len(flat_state):
            raise ValueError(
                f"structure has {expected} leaves, but flat_state has {len(flat_state)}"
            )
        loop = repeating(body_fn, steps, Settings(block_size=steps))
        return tuple(leaves_of(launch(loop, nest_like(structure, flat_state), node=cls)[0]))


class GradientCheckpointWrapper(LoopNode):
    """One call that keeps only its arguments."""

    @classmethod
    def apply(cls, body_fn: Callable[..., Any], *args: Any) -> tuple[Tensor, ...]:
        """Returns the tensors among the results of `body_fn(*args)`."""
        require_callable(body_fn, "body_fn")
        return tuple(flatten(run_as_loop(body_fn, args, {}, Settings(), cls), share=False).tensors)
