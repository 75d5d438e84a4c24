"""The graph of steps: `plan` checks it against the signatures, `run` takes one call through it."""
