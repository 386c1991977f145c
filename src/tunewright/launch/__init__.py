"""Starting tasks on this machine, on Slurm or on Kubernetes, and starting the ranks of a job."""
