"""Trains on test hosts while workers and hosts are killed, frozen and cut off."""
