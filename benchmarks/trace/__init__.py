"""Which files of the runtime a plain request passes through."""
