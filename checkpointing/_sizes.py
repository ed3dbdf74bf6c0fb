"""Numbers of bytes, as people write them, and the tables that reports print them in."""

import math
import numbers
import re
from collections.abc import Sequence

_SIZE = re.compile(
    r"\s*((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(?:([kmgt])(i?))?(?:b|bytes?)?\s*"
)


def parse_bytes(size: object, name: str) -> int:
    """A number, or text with a decimal ("2GB", "512M") or binary ("1.5 GiB") unit."""
    if isinstance(size, str):
        if (match := _SIZE.fullmatch(size.lower())) is None:
            raise ValueError(f"{name} must be a size such as '2GB' or '1.5 GiB', not {size!r}")
        number, prefix, binary = match.groups()
        value = float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        value = float(size)
    else:
        raise TypeError(f"{name} must be a number of bytes or text such as '2GB', not {size!r}")
    if not 1 <= value < math.inf:
        raise ValueError(f"{name} must be finite and at least one byte, not {size!r}")
    return round(value)


def format_bytes(size: float) -> str:
    power = min(4, max(0, int(size).bit_length() - 1) // 10)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size:.0f} B"


def table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Labels to the left, under their heading, and all else to the right."""
    lines = [heading, *([f"  {label}", *cells] for label, *cells in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for label, *cells in lines
    )
