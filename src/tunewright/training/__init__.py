"""Training: `launch.py` starts a job, `job.py` and `preflight.py` set it up, and `trainer.py` takes the steps."""
