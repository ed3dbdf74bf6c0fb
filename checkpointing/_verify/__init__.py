"""Checks a replay against the forward pass.

Values are reduced to a `sketch`, and graphs to a `signature`. `compare` judges two sketches, and
`readback` brings them from an accelerator without a wait.
"""
