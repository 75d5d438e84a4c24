"""The data plane: everything that runs in a serving pod, and the client that calls it."""
