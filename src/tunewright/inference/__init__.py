"""Generating answers with a run or a model, in this process."""
