"""The durable record of a pool."""
