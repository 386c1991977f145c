"""Nemotron-H on one packed stream of tokens."""
