"""What there is and what is claimed of it, over time. Nothing here knows what a lease is for."""
