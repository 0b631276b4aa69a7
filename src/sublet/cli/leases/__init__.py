"""Commands that get, show and change leases."""
