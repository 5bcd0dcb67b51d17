"""The driver, which runs in the launcher's process and makes every decision about a job.

A `Driver` runs a `JobSpec`, and reaches each host's agent through an `AgentPool`.
"""
