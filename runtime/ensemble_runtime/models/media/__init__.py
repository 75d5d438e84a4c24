"""Decodes the files that callers send: images and audio."""
