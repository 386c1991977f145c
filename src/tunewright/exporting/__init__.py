"""Exporting a run as a merged model, or as an adapter for PEFT or vLLM."""
