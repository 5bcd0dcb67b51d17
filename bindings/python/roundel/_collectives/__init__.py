"""The collectives, written once for all frameworks."""
