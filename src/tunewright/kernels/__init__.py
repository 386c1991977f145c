"""The operations that a training step spends its time in.

Each has one entry point, which holds a plain PyTorch reference and calls a fast version when `backend.is_fast` says so.
Most fast versions are in the module of the same name in `triton/`.

In shapes, T is the number of tokens in a micro-batch. In formulas, W' is the transpose of W.
"""
