from tests.store.conftest import location, new_url, open_store, postgres  # noqa: F401 (fixtures)
