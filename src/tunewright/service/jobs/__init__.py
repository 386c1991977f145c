"""Customization jobs: their routes, their queue, and the commands that carry them out."""

VLLM_FOLDER = "vllm"  # within a job's PEFT export: the same adapter in vLLM's layout
PROGRESS, SCORES = "progress.json", "scores.json"  # what `score-job` writes for the console
