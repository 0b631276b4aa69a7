"""Who gets what, when and where. It reads no clock, does no I/O and is deterministic."""

from sublet.planner.capacity.ledger import Closed
from sublet.planner.explain import Forecast
from sublet.planner.outlook import Outlook
from sublet.planner.planner import Decision, Planner

__all__ = ["Closed", "Decision", "Forecast", "Outlook", "Planner"]
