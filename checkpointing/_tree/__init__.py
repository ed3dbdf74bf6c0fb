"""Takes nested state apart into tensors and a structure, and puts it together again.

Tuples, lists and dicts are opened directly. Any other object is opened the way `copy` opens it,
through `__reduce_ex__`, which keeps a deque's `maxlen`, a dataclass's frozen fields and a cache
object's layers. Nothing here recurses, so a nest may be as deep as it likes, and may have cycles.
"""

from .kinds import SCALARS, is_stateful, keep_whole
from .nest import Nest, flatten, leaves_of, nest_like, relocated, tensors_in
from .structure import Part, Structure

__all__ = [
    "SCALARS",
    "Nest",
    "Part",
    "Structure",
    "flatten",
    "is_stateful",
    "keep_whole",
    "leaves_of",
    "nest_like",
    "relocated",
    "tensors_in",
]
