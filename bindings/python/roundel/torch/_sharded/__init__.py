"""`ShardedOptimizer`."""
