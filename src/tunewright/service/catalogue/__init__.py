"""The catalogue: targets, which are base models, and the configs that say how to train them."""
