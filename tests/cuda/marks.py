import pytest

slow_on_the_double = pytest.mark.parametrize(
    "gpu",
    [pytest.param("double", marks=pytest.mark.slow), pytest.param("real", marks=pytest.mark.gpu)],
    indirect=True,
)
