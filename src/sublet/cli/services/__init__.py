"""Commands that run, install and back up servers and agents."""
