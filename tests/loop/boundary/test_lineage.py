"""The ties between the tensors of a state, which a boundary keeps."""

from checkpointing._loop.boundary.lineage import lineage_of
from checkpointing._torch.graph import Ownership
from tests.oracle import leaf


def test_a_chain_in_the_state_enters_with_one_edge_a_tensor():
    chain = [leaf(4)]
    for _ in range(50):
        chain.append(chain[-1].sin() + chain[0])
    assert lineage_of(chain[::-1], Ownership()) == [
        ([50], []),
        *(([i], [i + 1]) for i in range(49, -1, -1)),
    ]
