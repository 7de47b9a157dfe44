"""The errors that callers are expected to handle. Each message is one line that names the cause."""


class StartupError(Exception):
    """The engine cannot run with these models or settings."""


class RequestError(ValueError):
    """One request is invalid; no other is affected. `param` and `code` are as in OpenAI's errors."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
