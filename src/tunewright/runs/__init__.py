"""The run folder: atomic writes, events and checkpoints' places."""
