"""Roundel's benchmarks. Run each as a module, from the repository's root.

python -m benchmarks.report.cpu --help
roundel run -np 2 python -m benchmarks.training.sharded
"""
