"""Starts agents in Spark tasks."""
