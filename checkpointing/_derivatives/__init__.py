"""Derivatives that the loop's own node cannot give: higher ones, and those of `torch.func`.

Both cut the loop into blocks, make each block a pure function of tensors (`steps`), and give it a
node that saves only its inputs (`node`). That node's derivatives are again such nodes.

`higher_order` builds that chain in a backward with `create_graph=True`. A transform sees through no
stored state and no hand-written backward, so `transformed` builds it in the forward pass, while
`captures` finds the tensors that each block takes from outside.
"""
