"""Other tools' names for our settings, and importing Axolotl's and LLaMA-Factory's configs."""
