"""`compile=True`: runs static steps as fused kernels from Inductor. Nothing else imports this.

`block` shows its first steps to the `static_check`, which asks `purity` about their Python side.
`program` then traces one step and its backward (`tracer`), with `symbols` for its `counters`. That
trace is the key to a cache of graphs and kernels (`graphs`, `kernels`), so what Python decided is
never stale. `runner` calls the kernels.

The step is traced on the real tensors, since strides decide whether `reshape` copies and where
random numbers land. The trace is made functional, unrolled, and cut into forward and backward by
PyTorch's min-cut partitioner (`halves`). Operators that Inductor must not touch are `opaque`.
Inductor has faults of its own, so each kernel's first results are `checked`.
"""
