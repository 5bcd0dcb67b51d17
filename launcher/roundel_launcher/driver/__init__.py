"""The driver, which runs in the launcher's process and makes every decision about a job."""
