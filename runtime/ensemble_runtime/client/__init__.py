"""The Python client. `wire.py` and `values.py` do no I/O; `sync.py` and `aio.py` add only that."""

KEY_VARIABLE = "ENSEMBLE_KEY"
