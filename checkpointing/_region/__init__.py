"""One call of a `checkpoint`: autograd's own graph, without its saved tensors.

The function runs on the caller's own objects, under a pack hook. When it returns, the saved tensors
that it has made are dropped. When backward first unpacks one, the function runs again, and what it
saves then takes their places, in order. The replay's graph is thrown away.

So views, hooks and attributes need no care, and the gradient is right if the saved tensors are.
`region.py` uses private names of PyTorch's as it is imported.
"""
