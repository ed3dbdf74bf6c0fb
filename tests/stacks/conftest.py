from ..contract.conftest import double_precision

__all__ = ["double_precision"]
