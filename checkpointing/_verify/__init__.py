"""Checks a replay against the forward pass.

Values are reduced to a `sketch`. `compare` judges two sketches, and `readback` brings them from an
accelerator without a wait.

A graph is reduced to a `signature`. A `trace` lists its nodes, `nodes` says what to read of each,
and `constants` sums what they have saved. `readings` reads the tensors that no sum can stand for,
and `listed` compares those. `events` adds what the nodes do not show.
"""
