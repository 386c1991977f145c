"""Nemotron-H: Mamba-2, attention, MLP and mixture-of-experts layers, for text and images."""
