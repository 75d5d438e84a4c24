"""Every stated limit on what a caller may send. docs/failure-modes.md explains each."""

MIB = 2**20

BODY_BYTES = 128 * MIB  # after decompression
BYTES_IN_FLIGHT = 512 * MIB
REQUEST_OVERHEAD_BYTES = 64 * 1024  # charged to each request, so that tiny ones are bounded too
BODY_STALL_SECONDS = 10
SLOWEST_BYTES_A_SECOND = 16 * 1024
IDLE_CONNECTION_SECONDS = 3630  # longer than a proxy keeps its own, so that the proxy closes first
TENSORS = 1024
RANK = 32  # and so the depth of nested JSON data
ELEMENTS = 2**31
ROWS = 1_000_000
IMAGE_PIXELS = 100_000_000
TILES = 100_000
