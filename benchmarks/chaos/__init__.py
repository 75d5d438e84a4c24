"""Overload, faults and bad input, against real processes. `make chaos` runs them long; tests/faults, short."""
