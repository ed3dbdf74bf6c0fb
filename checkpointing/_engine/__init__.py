"""Runs a loop as one autograd node, by a schedule that it is handed.

Invariants, cited by number in this package:

1. The first pass runs each step once, with grad on, so the body sees what the plain loop shows it.
2. Every tensor that can receive a gradient is an input of the node, and gets one sum from it.
3. The graph of a segment is cut from its past. Backward across a cut raises.
4. A replay leaves random streams, buffers and module attributes as it found them.
5. State 0 lasts as long as the node may run again. All other stored states are used once.
"""

from .budget import Budget
from .first_pass import FirstPass
from .loop import Loop
from .meter import Costs
from .node import LoopNode
from .run import run

__all__ = ["Budget", "Costs", "FirstPass", "Loop", "LoopNode", "run"]
