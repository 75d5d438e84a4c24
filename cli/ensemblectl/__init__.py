"""The `ensemblectl` command: one module a subcommand."""
