"""Every family without a folder of its own, run by transformers' code."""
