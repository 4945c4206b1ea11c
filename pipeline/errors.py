"""What can go wrong, by how much of the job it takes with it."""


class MmpipeError(Exception):
    """The run failed. The message is written for the user and shown without a traceback."""

    exit_status = 1


class ConfigError(MmpipeError):
    """The job cannot run as written. The message is one sentence naming the setting and the way out."""

    exit_status = 2


class OutputBusyError(MmpipeError):
    """Another live run holds the output."""

    exit_status = 75


class ShardError(MmpipeError):
    """One input file, or part of one, cannot be read now. The others go on, and the next run tries it again."""


class EngineDeadError(MmpipeError):
    """The engine can serve no more requests. This is never filed as a bad row."""


class RowError(Exception):
    """One row or request cannot be answered. It becomes an error row and its neighbours go on."""

    def __init__(self, code: str, message: str, transient: bool = False) -> None:
        super().__init__(code, message, transient)
        self.code = code
        self.message = message
        self.transient = transient  # a temporary failure, which the next run tries again

    def __str__(self) -> str:
        return self.message

    def as_record(self) -> dict[str, str | bool]:
        return {"code": self.code, "message": self.message, "transient": self.transient}


def require(holds: bool, message: str) -> None:
    if not holds:
        raise ConfigError(message)
