"""Whole jobs, from a spec to a run folder and on to exports and answers."""
