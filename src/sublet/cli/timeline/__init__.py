"""`sublet timeline`, and the chart that it draws."""
