"""What crosses a wire: orders to hosts, their reports, and the messages of the HTTP API."""
