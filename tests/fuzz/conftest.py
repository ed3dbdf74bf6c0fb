from tests.contract.conftest import double_precision
from tests.engine.conftest import no_cycle_collector

__all__ = ["double_precision", "no_cycle_collector"]
