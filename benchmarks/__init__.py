"""Time and peak memory of `scan` beside the plain loop and its peers. See docs/benchmarks.md."""
