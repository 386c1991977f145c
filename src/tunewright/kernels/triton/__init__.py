"""The Triton kernels, with their launchers and autograd functions.

These modules are imported only when a fast version runs, since some machines have no Triton. Nothing is autotuned, and
nothing is recompiled when the number of tokens changes. In a kernel, a plural name such as `xs` is a pointer.
"""
