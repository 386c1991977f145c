"""Reading, writing, holding, quantizing and offloading weights."""
