"""Limits on a job, which hold for the launcher's flags and for arguments from Python alike."""

MAX_RANKS = 1024
MAX_COOLDOWN = 3600
