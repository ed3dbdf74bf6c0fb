"""`compile=True`: runs static steps as fused kernels from Inductor. Nothing else imports this.

`block` shows its first steps to the `static_check`, which asks `purity` about their Python side.
`program` then traces one step and its backward (`tracer`), with `symbols` for its `counters`. That
trace is the key to a cache of graphs and kernels (`graphs`, `kernels`), so what Python decided is
never stale. `runner` calls the kernels.
"""
