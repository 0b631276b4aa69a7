"""How a lease's steps move from one state to the next."""
