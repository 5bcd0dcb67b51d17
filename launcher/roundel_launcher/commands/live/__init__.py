"""What the commands that talk to a running job share."""
