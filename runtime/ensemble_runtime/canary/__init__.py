"""A serving router's side of a canary, and the candidate's. `spec/split.py` says what they promise."""
