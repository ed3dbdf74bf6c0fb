"""Runs a loop under `torch.func`, with one autograd node for each block of steps.

A transform sees through no stored state and no hand-written backward, so a whole loop cannot be one
node there. `forward` runs each block for real, while a `watch` finds the tensors that it captures.
That makes the block a pure function of tensors (`pure`), to which `derivatives` gives a node that
every transform can differentiate or batch, to any order.
"""
