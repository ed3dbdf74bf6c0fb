"""The state on its way from one segment to the next."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..._tree import Nest


class Crossing(NamedTuple):
    """A state that holds no segment's graph.

    A tensor crosses *directly*, as the same object, unless a step has computed it with a graph. So
    a weight, a leaf or a constant keeps its identity. Each other one is a detached tensor here, and
    enters the next segment as an alias.
    """

    nest: Nest
    direct: Collection[int] = ()  # The indices of those that require grad and cross directly.
    # The containers to fill again, by their numbers. The others are made anew.
    containers: Mapping[int, Any] = {}
    # Those of the others that are the very objects which the steps have returned, by their indices.
    # A body may know a tensor by its identity, so each of these becomes its own alias.
    objects: Mapping[int, Tensor] = {}
