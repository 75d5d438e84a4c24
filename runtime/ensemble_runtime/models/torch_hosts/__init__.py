"""What every torch format shares: the device, `precision` and `compile`. Start with `hosted.py`."""
