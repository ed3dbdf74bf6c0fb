"""Puts the `y`s of the steps together: stacked, or with `stack=False` as a list."""
