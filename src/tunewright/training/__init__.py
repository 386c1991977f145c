"""Training: `launch.py` starts a job, `job.py` sets it up, and `trainer.py` takes the steps."""
