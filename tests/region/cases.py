from checkpointing import checkpoint
from tests.oracle import assert_same, seeded


def agrees(scenario, tolerance=1e-9, **options):
    """`scenario(wrap)` observes the same whether `wrap` is `checkpoint` or does nothing."""
    expected = seeded(scenario, lambda fn: fn)
    assert_same(seeded(scenario, lambda fn: checkpoint(fn, **options)), expected, tolerance)
