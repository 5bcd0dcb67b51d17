"""What the benchmarks share: starting jobs, timing, models and tables."""
