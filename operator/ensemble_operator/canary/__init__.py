"""`rollout: Canary`: a new revision's trial on real requests, between its start and its admission."""
