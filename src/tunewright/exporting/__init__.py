"""A run's adapters as a merged checkpoint, or as files for PEFT and vLLM."""
