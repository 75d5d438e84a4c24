"""The multiplexed binary link between a router and the replicas of its models."""
