"""The run folder and its report, atomic writes, and Python child processes."""
