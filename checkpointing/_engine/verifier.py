"""Holds the replays of one backward pass against the evidence of the first pass."""

from collections.abc import Sequence

from torch import Tensor

from .._replay.audit import Audit, mismatch
from .._replay.evidence import Evidence, Tally
from .._replay.fingerprint import Fingerprint, fingerprint, sketch_steps
from .._replay.scope import Witness
from .._state import Nest
from .tape import Tape

_DWARFS_A_STATE = 16  # steps, beside whose activations two more copies of the state are little


class Verifier:
    """Each recording must end where the next one began, and the last where the first pass ended.

    That chain covers every step and keeps one fingerprint, whatever the schedule.
    """

    def __init__(self, tape: Tape, evidence: Evidence) -> None:
        self._loop, self._length, self._evidence = tape.loop, tape.length, evidence
        self.audit = Audit(tape.ambient.coarsest_dtype)
        self.expected = evidence.final
        self._surrogates = Tally()

    def beginning(self, state: Nest, steps: int) -> Fingerprint:
        """What to keep of the state from which a recording of that many steps starts."""
        settings = self._loop.settings
        spare = settings.memory_budget is None and settings.offload in ("cpu", None)
        return fingerprint(state, whole=spare and steps >= _DWARFS_A_STATE)

    def state(self, actual: Fingerprint, start: int, stop: int) -> None:
        assert self.expected is not None
        self.audit.states(self.expected, actual, start, stop)

    def outputs(self, ys: Sequence[Tensor], witness: Witness, start: int, stop: int) -> None:
        self._surrogates.add(witness)
        axis, structure = self._loop.axis, self._loop.steps.outputs
        for index, (y, sketches) in enumerate(zip(ys, self._evidence.ys)):

            def name(index: int = index) -> str:
                assert structure is not None
                return structure.path("y", index)

            expected = axis.window(sketches, start, stop, dim=0)
            actual = sketch_steps(y, axis.dim).to(expected.dtype)
            self.audit.sketches(expected, actual, y.dtype, start, stop, name)

    def skip(self, tally: Tally) -> None:
        """Counts the surrogate losses of steps that are not replayed."""
        self._surrogates.merge(tally)

    def finish(self, *, surrogates: bool = True) -> None:
        then, now = self._evidence.surrogates, self._surrogates
        if surrogates:
            if then.count != now.count or then.sums.keys() != now.sums.keys():
                raise mismatch(0, self._length, "number of surrogate losses")
            for key, sums in then.sums.items():
                self.audit.sketches(
                    sums, now.sums[key], key[1], 0, self._length, lambda: "surrogate loss"
                )
        self.audit.finish()
