"""NeMo Customizer's API, its two stores and OpenAI-style inference, in one process that never imports torch."""
