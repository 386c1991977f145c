"""The typed description of a job, and of the model it tunes."""
