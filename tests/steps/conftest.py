import warnings

import pytest

from tests.fixtures import double_precision

__all__ = ["double_precision"]


@pytest.fixture
def no_fallback():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "compile=True")
        yield
