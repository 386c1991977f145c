"""The training loop, its checkpoints and its self-checks."""
