"""Measures what steps cost, and warns when checkpointing saves little (`savings`).

The `meter` sizes a loop's steps, from which `budget` picks the schedule. `profiler` runs short
`trial`s of a step for `profile`, and `planner` predicts from those for `plan`.
"""
