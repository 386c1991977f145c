"""Generating answers, scoring them, and the report."""
