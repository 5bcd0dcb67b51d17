"""Benchmarks of whole training steps, against Horovod, DDP and torchrun."""
