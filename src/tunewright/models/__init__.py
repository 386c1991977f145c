"""Models. `base.py` is what the rest of Tunewright asks of one, and `registry.py` finds a checkpoint's family."""
