"""Benchmarks of single collectives. The C++ files here are roundel-bench."""
