"""Commands about the pool as a whole: its hosts, images, people and history."""
