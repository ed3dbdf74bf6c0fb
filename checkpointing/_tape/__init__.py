"""`rematerialize`: what to keep, where it waits, and the report.

A recorder from `_native` sees every operator, and links values, each one version of one storage,
into a graph of operations. It takes over what autograd saves. The `Tape` decides for it: where the
record is cut, how the values that cross a cut are stored, when saved tensors are dropped, and how
much of the record is replayed when backward needs one.

The ledger's count of what is in memory is never too low, and gradients wait in it from a tensor's
last read back to its operator. `room` drops the saved storage with the lowest *price*, which is the
cost for each byte of computing it from other saved storages. `blocks` makes a cut at about the root
of half the saved bytes times the size of a state, and `restoring` splits a block that does not fit.
Neither the prices nor the first placing of the cuts depend on the budget, so a larger budget never
recomputes more.

A write without an operator shows in one of five ways: NumPy marks a storage as not resizable, a
version passes the number of writes seen, a fresh buffer is read before any operator has filled it,
Python takes a pointer, or a custom Function changes an argument (`foreign`). Verification is the
net for any other. A compiled graph, a Triton launch or a loop is one operation (`calls`).
When a layer's weights are released, its block ends at a cut that is never removed (`sharding`).
"""
