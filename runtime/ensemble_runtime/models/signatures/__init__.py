"""What a model takes and gives: its artifact's word, its manifest's, and whether it may be batched."""
