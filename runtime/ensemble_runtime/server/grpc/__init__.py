"""The gRPC transport. Only a router imports it."""
