from checkpointing._storage import open_tier, stored_bytes

from .cases import assert_copies, state
from .stand_in import Stream


def test_neither_put_nor_prefetch_waits_for_its_copy(stand_in):
    tier = open_tier("cpu")
    held = tier.put(state(1))
    held.prefetch()
    held.prefetch()
    assert len(stand_in.queue) == 2
    assert_copies(held.get(), state(1))
    assert stand_in.reloads == 1


def test_an_offload_is_waited_for_only_by_the_next(stand_in):
    tier = open_tier("cpu")
    for step in range(3):
        tier.put(state(step) + state(step))
        assert (stand_in.offloads, len(stand_in.queue)) == (step + 1, 1)
    tier.flush()
    assert stand_in.device_bytes() == 0


def test_device_memory_stays_within_in_flight(stand_in):
    tier = open_tier("cpu")
    limit = tier.in_flight * stored_bytes(*state(0))
    stack = []
    for step in range(8):
        stack.append(tier.put(state(step)))
        stack[step // 2].prefetch()
        assert stand_in.device_bytes() <= limit
    tier.close()
    assert stand_in.device_bytes() == 0
    for step, held in enumerate(stack):
        assert_copies(held.get(), state(step))


def test_the_stream_is_looked_up_at_each_call(stand_in):
    tier = open_tier("cpu")
    first = tier.put(state(1))
    stand_in.current = Stream(stand_in)
    second = tier.put(state(2))
    second.prefetch()
    stand_in.current = Stream(stand_in)
    assert_copies(second.get(), state(2))
    assert stand_in.current.events_awaited == 1
    assert_copies(first.get(), state(1))


def test_later_loops_reuse_the_pinned_buffers(stand_in):
    for loop in range(3):
        tier = open_tier("cpu")
        stack = [tier.put(state(loop + step)) for step in range(4)]
        while stack:
            assert_copies(stack.pop().get(), state(loop + len(stack)))
    assert stand_in.pins == 4
