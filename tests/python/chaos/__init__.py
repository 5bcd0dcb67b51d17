"""Trains the demo's model on test hosts while ranks are killed, frozen, cut off and added."""
