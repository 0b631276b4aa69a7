"""Step types: what a host does to bring a step up."""
