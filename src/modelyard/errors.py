"""The errors that modelyard raises. Their kind tells the worker loop what to do next."""


class ModelyardError(Exception):
    """An error with a stable `code`, and a `message` that names the thing, cause and cure."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class PermanentError(ModelyardError):
    """Trying again cannot help, so the stage fails at once."""


class TemporaryError(ModelyardError):
    """Trying again may help, so the stage backs off, up to a bound on its attempts."""


class BlockedError(ModelyardError):
    """The operator must change something. The stage says so once, then resumes by itself."""


class BusyError(ModelyardError):
    """What the stage needs is in use. It waits its turn, and that counts as no attempt."""
