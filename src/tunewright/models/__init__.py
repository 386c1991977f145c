"""The model protocol, its two implementations, and LoRA."""
