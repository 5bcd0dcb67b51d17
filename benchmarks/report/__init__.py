"""Runs the other benchmarks for the performance page: cpu.py on any machine, gpu.py on GPUs."""
