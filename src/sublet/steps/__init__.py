"""Step types. Other packages add theirs under the entry point group `sublet.steps`."""

import logging
from functools import cache
from importlib.metadata import entry_points

from sublet.stack.contract import StepType
from sublet.steps.command import Command
from sublet.steps.script import Script
from sublet.steps.volume import Volume

log = logging.getLogger(__name__)


@cache
def installed_types() -> dict[str, type[StepType]]:
    """One that cannot be loaded is left out, so that it does not stop the leases that do without it."""
    types: dict[str, type[StepType]] = {"command": Command, "script": Script, "volume": Volume}
    for entry in entry_points(group="sublet.steps"):
        try:
            kind = entry.load()
            if not issubclass(kind, StepType) or entry.name in types:
                raise TypeError("it must be a subclass of StepType, under a name of its own")
            types[entry.name] = kind
        except Exception as error:
            log.error("The step type %s (%s) cannot be used: %r", entry.name, entry.value, error)
    return types
