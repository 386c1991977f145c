"""Generating answers with a run or a model."""
