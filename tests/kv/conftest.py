from tests.handoff.conftest import here, pair, there  # noqa: F401
