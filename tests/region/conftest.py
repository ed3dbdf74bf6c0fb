from tests.fixtures import double_precision

__all__ = ["double_precision"]
