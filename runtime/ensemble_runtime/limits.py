"""Every stated limit on what a caller may send. docs/failure-modes.md explains each."""

MIB = 2**20

BODY_BYTES = 128 * MIB  # after decompression
BYTES_IN_FLIGHT = 512 * MIB
REQUEST_OVERHEAD_BYTES = 64 * 1024  # charged to each request, so that tiny ones are bounded too
JSON_DEPTH = 100
TENSORS = 1024
RANK = 32
ROWS = 1_000_000
IMAGE_PIXELS = 100_000_000
TILES = 100_000
