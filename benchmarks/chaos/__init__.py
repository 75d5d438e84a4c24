"""Overload, faults and bad input on real processes: long in `make chaos`, and short in tests/faults."""
