"""Reading, holding and writing weights, packed or not."""
