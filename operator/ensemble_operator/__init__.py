"""The operator. `watches` queues a key; `reconcile` observes, asks `rollout` and `status`, and writes."""
