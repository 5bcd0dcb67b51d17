"""`DistributedOptimizer`."""
