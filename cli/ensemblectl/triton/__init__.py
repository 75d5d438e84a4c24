"""For `import-triton`: read a model repository, translate each model and ensemble, and write YAML."""
