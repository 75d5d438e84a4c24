"""What `ensemblectl check` looks at beyond the spec: the models' files, and what a cluster would refuse."""
