"""Serving on one machine: what stands in for the cluster under `ensemblectl run`."""
