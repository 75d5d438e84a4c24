"""Dynamic batching: `policy` decides, `rows` reshapes, `batcher` runs the two against a clock."""
