"""Finding one lease a plan around all that is claimed. The calendar is left as it was."""
