"""The leader's side of conduits."""
