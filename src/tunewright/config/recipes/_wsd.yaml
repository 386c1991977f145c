# Megatron-Bridge's default has no stable phase.
train: {schedule: wsd, decay: 1.0}
