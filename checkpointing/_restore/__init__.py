"""Restores for a replay what a body reads outside its state, and undoes what the replay changes.

`state.ReplayState` is the way in. It takes a snapshot from each `Saver`. The `registry` makes those
for the generators, modules and tensors that the body's code names or calls, so their cost follows
the step and not the program. `writes` makes them for the storages that the steps write to.
"""
