"""The cookbook's rows, from TAT-DQA and BizBench or from the user's own files."""
