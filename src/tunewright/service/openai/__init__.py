"""OpenAI-compatible answers from base models and finished jobs."""
