"""The output of `tierserve batch`, which is also its only record of progress.

It has one line for each row of the input, in order. Each line starts with an id that holds the job's fingerprint and
the row's place, so the file itself says whose it is and where to go on.
"""

import json
import os
import time
from pathlib import Path
from typing import Any

from loaders.jobs import JobError, lock

_SYNC_SECONDS = 5
_ERROR_FREE = b',"error":null}\n'  # how the line of a row that succeeded ends


class Output:
    def __init__(self, path: Path, job: str) -> None:
        """Keeps the whole lines that this job has written there, and refuses a file that holds anything else."""
        self._path, self._job, self._synced_at = path, job, time.monotonic()
        self.rows = self.errors = 0
        if path.exists() and not path.is_file():
            raise JobError(f"{path} is not a plain file, which the output must be for the job to resume")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b")
        except OSError as error:
            raise JobError(f"Cannot write to {path}: {error.strerror}") from error
        try:
            lock(self._file.fileno(), path)
            self._resume()
        except BaseException:
            self._file.close()
            raise

    def write(self, fields: dict[str, Any], status: int | None, body: bytes, error: dict[str, str] | None) -> None:
        """The next row's line. `body` is JSON already."""
        reply = b'{"status_code":%d,"request_id":"%s","body":%s}' % (status or 0, self._id(), body)
        line = b'%s%s,"response":%s,"error":%s}\n' % (
            *(self._opening(), _compact(fields)[1:-1], reply if status else b"null", _compact(error)),
        )
        try:
            self._file.write(line)
            self._file.flush()
            if time.monotonic() - self._synced_at > _SYNC_SECONDS:
                self.sync()
        except OSError as failure:
            raise JobError(f"Cannot write to {self._path}: {failure.strerror}") from failure
        self.rows, self.errors = self.rows + 1, self.errors + (error is not None)

    def sync(self) -> None:
        os.fdatasync(self._file)
        self._synced_at = time.monotonic()

    def close(self) -> None:
        self._file.raw.close()  # every line was flushed; after a full disk, what is left must not be tried again

    def _id(self) -> bytes:
        return f"batch_req_{self._job}_{self.rows + 1}".encode()

    def _opening(self) -> bytes:
        return b'{"id":"%s",' % self._id()

    def _resume(self) -> None:
        self._file.seek(0)
        kept = 0
        while start := self._file.read(len(self._opening())):
            # A power cut can leave zeros where the last lines were to go.
            torn = start.rstrip(b"\0")
            if not self._opening().startswith(torn) or not (torn or self.rows):
                raise JobError(self._refusal(start))
            line = start + self._file.readline()
            if not line.endswith(b"\n") or b"\0" in line:
                break
            self.rows, self.errors, kept = (
                self.rows + 1,
                self.errors + (not line.endswith(_ERROR_FREE)),
                kept + len(line),
            )
        self._file.truncate(kept)
        self._file.seek(kept)

    def _refusal(self, start: bytes) -> str:
        if self.rows or self._job.encode() in start:
            return f"{self._path} was changed at line {self.rows + 1}: cut it off there, or name another output"
        ours = start.startswith(b'{"id":"batch_req_')
        holds = "the output of a job with another input, model, tier or --parameters" if ours else "something else"
        return f"{self._path} holds {holds}: name another output, or delete that one"


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
