"""Evaluating a model on held-out rows, and scoring answers."""
