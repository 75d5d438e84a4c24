"""What the server says about itself and its models, for any transport to encode."""
