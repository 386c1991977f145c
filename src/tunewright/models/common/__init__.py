"""The layers, and the model around them, that our own families are built from."""
