"""Choices made from sizes alone, before any weight loads."""
