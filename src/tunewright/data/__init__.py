"""The path from a user's files to the tokens of a training step.

`sources` finds the files and `readers` yields their rows. `schemas` turns each row into a conversation, a preference
pair or plain text, and `encoder` turns that into an example: token ids and a loss mask. `dataset` keeps examples on
disk, `loader` chooses those of each step, and `packing` joins them into micro-batches. Data that is too large to encode
in advance is streamed by `corpus`.
"""
