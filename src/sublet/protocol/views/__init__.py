"""The bodies of API answers. Times are RFC 3339 in UTC, also inside messages."""
