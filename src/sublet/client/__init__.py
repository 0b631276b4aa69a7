"""Talking to a server. Every command imports this, so it imports nothing that is slow to load."""

from sublet.client.client import Client

__all__ = ["Client"]
