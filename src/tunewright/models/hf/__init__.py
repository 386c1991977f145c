"""Any other family: the transformers model, behind the same protocol."""
