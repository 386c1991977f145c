"""Spreading a model and its rows over processes. Model code knows nothing of it."""
