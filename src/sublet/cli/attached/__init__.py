"""Standing in for a program that runs in a lease: its input and output, and its terminal."""
