"""`rematerialize`: what to keep, where it waits, and the report.

A recorder from `_native` sees every operator, and links values, each one version of one storage,
into a graph of operations. It takes over what autograd saves. The `Tape` decides for it: where the
record is cut, how the values that cross a cut are stored, when saved tensors are dropped, and how
much of the record is replayed when backward needs one.
"""
