"""The files of the pool's images: taking them in, checking them, and clearing them away."""
