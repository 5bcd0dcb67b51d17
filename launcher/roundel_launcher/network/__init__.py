"""Chooses the network that connects a job's hosts."""
