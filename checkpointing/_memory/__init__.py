"""Measures what steps cost: to keep a loop within `memory_budget`, and to profile and plan it."""
