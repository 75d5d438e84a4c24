"""The Open Inference Protocol as pure codecs, shared by the server, the client and remote steps."""
