train: {schedule: wsd}
differences:
  - The rate falls over the last fifth of the steps. NVIDIA's share is not known here.
