"""Corpora: data that is streamed during training, because it may be too large to encode in advance.

The sizes of blocks, windows, chunks and pools decide the order of samples, so changing one breaks resuming stored runs.
"""
