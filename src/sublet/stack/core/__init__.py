"""Deciding what each step does next. It reads no clock and does no I/O."""
