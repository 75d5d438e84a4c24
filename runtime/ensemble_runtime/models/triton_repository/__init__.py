"""Reads a Triton model's files without running them, for both `import-triton` and the `triton` format."""
