"""Starts agents in Ray actors."""
