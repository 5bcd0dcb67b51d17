"""The error that a command reports as a message, without a traceback."""


class LaunchError(Exception):
    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status
