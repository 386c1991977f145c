"""`tunewright run`: the finance cookbook's settings and steps."""
