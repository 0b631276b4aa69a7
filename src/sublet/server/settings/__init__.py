"""`sublet.toml`: its one schema, and reading it."""

from sublet.server.settings.reading import read_settings
from sublet.server.settings.schema import Settings

__all__ = ["Settings", "read_settings"]
