"""`rematerialize`: records operators below autograd, and recomputes saved tensors from the record.

A `Recorder` sees every operator, and links `Value`s, each one version of one storage, into a graph
of `Operation`s. `SavedTensors` takes over what autograd saves, drops the oldest, and has `replay`
compute them again from the values that are stored at the `Cut`s which a `Placement` chooses.

Ownership runs one way: from autograd's nodes to saved values, to the operations that make them, and
to the stored values that those read. So all that backward has passed is freed by reference counts.
"""
