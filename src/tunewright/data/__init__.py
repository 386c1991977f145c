"""Files to conversations, to tokens and a loss mask, to packs."""
