class ReplyError(Exception):
    """A server answered with an error, or with something that cannot be measured."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
