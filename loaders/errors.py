"""Why a model could not be loaded. Each message is one line that names the cause."""


class LoadError(Exception):
    pass


class CheckpointError(LoadError):
    """The checkpoint is missing, broken or refused. No other tier would do better."""


class CapacityError(LoadError):
    """This tier lacks the memory or the back end. The next one may serve."""


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def in_units(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
