"""The finance cookbook, which `tunewright run` follows from a `config.env`, and the demo. Start at `steps.py`."""
