"""Hot operations. Each has a plain reference and a fast version with the same signature."""
