"""For `infer`: what a person types, as tensors; and tensors, as a person reads them."""
