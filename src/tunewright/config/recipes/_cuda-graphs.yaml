differences:
  - Training uses no CUDA graphs, since an H200 is idle for only about 3% of a step without them. What they would gain on
    a GB200 has not been measured.
