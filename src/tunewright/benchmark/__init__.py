"""Benchmarks, and small models for trying a recipe."""
