"""`sublet simulate`, and the figures that it prints."""
