"""What every transport does with a request: admit it, group it with like ones, and answer it."""
