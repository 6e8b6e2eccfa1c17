"""What lets a long job resume its own output, and no other's: fingerprints and a lock."""

import fcntl
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from loaders.errors import LoadError
from loaders.source import Source

_MODEL_FILES = ("*.safetensors", "*.bin", "*config.json", "tokenizer.json", "*.jinja")


class JobError(LoadError):
    """A job cannot start or go on. What it has written stays as it is."""


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


def data_fingerprint(paths: Iterable[Path]) -> str:
    """By content, so that the files may be moved or copied."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return fingerprint(digests)


def model_fingerprint(*sources: Source) -> str:
    """A hub model by its commit, so that it may be downloaded again. A folder by its files' sizes and times."""

    def marks(source: Source) -> Any:
        if source.commit:
            return source.commit, source.settings.subfolder
        files = sorted(path for pattern in _MODEL_FILES for path in source.folder.glob(pattern) if path.exists())
        return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]

    return fingerprint([marks(source) for source in sources])


def lock(descriptor: int, path: Path) -> None:
    """Held until the descriptor is closed, or the process dies."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise JobError(f"Another job is writing to {path}") from error
