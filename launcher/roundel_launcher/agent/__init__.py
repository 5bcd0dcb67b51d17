"""The agent, which runs on each host of a job and supervises the workers there."""
