"""Spreading a model and its batches over processes. It knows the shared layers, and no model family."""
