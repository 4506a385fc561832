from tests.store.conftest import embedded, serve, store, transport  # noqa: F401
