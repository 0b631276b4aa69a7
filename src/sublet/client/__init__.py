"""Talking to a server. Every command imports this, so it imports nothing that is slow to load."""

from sublet.client.client import Client
from sublet.client.destination import Destination

__all__ = ["Client", "Destination"]
