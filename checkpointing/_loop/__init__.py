"""Runs a loop as one autograd node, by the schedule that it is given.

`run.run` is the way in. It runs a `ForwardPass`, whose `ForwardResult` it attaches to the graph as
a `LoopNode`. That node's backward runs a `BackwardPass`. Both passes run steps in a `Segment`, and
report to `guards`. `boundary` has what crosses from one segment to the next.

These invariants are cited by number in this package:

1. The forward pass runs each step once, and unless the steps are static it runs them with grad
   enabled, so the body sees what it would see in the plain loop.
2. Every tensor that can receive a gradient is an input of the node, and gets one sum from it.
3. A segment's graph is not connected to the steps before it. A backward that would have to cross
   that boundary raises an error.
4. A replay leaves random generators, buffers and module attributes as it found them.
5. The initial state stays stored for as long as the node may run again. Every other stored state
   serves one backward pass.
"""
