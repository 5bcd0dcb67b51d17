"""Connects autograd to the native reducer."""
