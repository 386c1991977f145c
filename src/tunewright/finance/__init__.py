"""Finance workloads: drawn pages, the demo and the benchmark's rows."""
