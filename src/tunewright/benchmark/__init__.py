"""`tunewright bench`, its workloads, and debug models for trying a recipe at a tiny size."""
