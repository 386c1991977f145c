"""The Triton kernels. Imported only when the fast path runs, since some machines have no Triton."""
