"""The ways to start an agent on a host."""
