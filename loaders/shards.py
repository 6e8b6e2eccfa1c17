"""Streams rows from many data files, without loading them."""

import codecs
import glob
import json
import re
import zipfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from loaders.ahead import ahead
from loaders.errors import LoadError, first_line

LINE_LIMIT = 16 << 20  # bytes
_SUFFIXES = (".jsonl", ".ndjson", ".npy", ".pt")  # of the files that a folder supplies
_RUN_ROWS, _RUN_BYTES = 256, 1 << 20  # of rows that are handed between threads together
_RUNS_AHEAD = 4


class ShardError(LoadError):
    """A data file is missing, empty or malformed."""


class Position(NamedTuple):
    """Where reading goes on. It is plain numbers, so it can be saved."""

    epoch: int = 0
    shard: int = 0
    row: int = 0  # lines or rows of that shard that are done
    offset: int = 0  # bytes that they take, in JSON Lines


@dataclass(frozen=True)
class Row:
    path: Path
    after: Position
    value: Any  # what a line of JSON held, a text, or a 1-D array of token ids
    size: int  # in bytes, about
    problem: str | None = None  # why it has no value

    @property
    def number(self) -> int:
        """From 1. In JSON Lines it is the line's."""
        return self.after.row

    @property
    def is_tokens(self) -> bool:
        return isinstance(self.value, np.ndarray)

    def error(self, problem: object) -> ShardError:
        return ShardError(f"{self.path}, row {self.number}: {problem}")


class Shards:
    """`names` are files, folders or patterns. A 1-D token array is cut into rows of `row_tokens`, or is one row."""

    def __init__(self, names: Sequence[str | Path], row_tokens: int | None = None) -> None:
        self.paths, self._row_tokens = [path for name in names for path in _find(Path(name).expanduser())], row_tokens
        if not self.paths:
            raise ShardError("No data file is named")
        self._versions = list(map(_version, self.paths))
        for shard in range(len(self.paths)):  # so that a job does not fail hours in, at its last file
            next(self._read(Position(shard=shard)))

    def rows(self, start: Position | None = None, *, cycle: bool = False) -> Generator[Row, None, None]:
        """A thread reads ahead, into the next shard too. A row that is malformed comes with its `problem`."""
        for run in ahead(_in_runs(self._all(start or Position(), cycle)), _RUNS_AHEAD):
            yield from run

    def _all(self, at: Position, cycle: bool) -> Iterator[Row]:
        for epoch in count(at.epoch) if cycle else [at.epoch]:
            for shard in range(at.shard, len(self.paths)):
                yield from self._read(at._replace(epoch=epoch, shard=shard))
                at = Position()

    def _read(self, at: Position) -> Iterator[Row]:
        path, empty = self.paths[at.shard], not at.row
        with _explained(path):
            self._check_unchanged(at.shard)
            rows = _items(path, self._open(path), at) if path.suffix.lower() in (".npy", ".pt") else _lines(path, at)
            for row in rows:
                empty = False
                self._check_unchanged(at.shard)
                yield row
            self._check_unchanged(at.shard)
        if empty:
            raise ShardError(f"{path} is empty")

    def _check_unchanged(self, shard: int) -> None:
        if _version(self.paths[shard]) != self._versions[shard]:
            raise ShardError(f"{self.paths[shard]} was changed while the job was reading it")

    def _open(self, path: Path) -> Any:
        content: Any
        if not path.stat().st_size:
            return []
        if path.suffix.lower() == ".npy":
            content = np.lib.format.open_memmap(path, mode="r")
        else:
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            if isinstance(content, list | tuple):
                return content
            if not isinstance(content, torch.Tensor):
                raise ShardError(f"{path} holds a {type(content).__name__}, not a tensor or a list of texts")
            content = content.numpy()
        if content.dtype.kind not in "iu" or content.ndim not in (1, 2):
            raise ShardError(f"{path} holds {content.dtype} {list(content.shape)}, not token ids in 1 or 2 dimensions")
        if not content.size:
            return []
        return content if content.ndim == 2 else _Cut(content, self._row_tokens or len(content))


@dataclass(frozen=True)
class _Cut:
    tokens: np.ndarray
    width: int

    def __len__(self) -> int:
        return -(-len(self.tokens) // self.width)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[index * self.width : (index + 1) * self.width]


def _version(path: Path) -> tuple[int, int]:
    with _explained(path):
        status = path.stat()
    return status.st_size, status.st_mtime_ns


def supplies(name: str, path: Path) -> bool:
    """Whether a file, folder or pattern would supply a file, once that exists."""
    given, path = Path(name).expanduser().resolve(), path.resolve()
    if given.is_dir():
        return path.parent == given and _is_data(path)
    return path == given or (path.exists() and given.exists() and path.samefile(given)) or path.match(str(given))


def _is_data(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and path.name[0] != "."


def _find(name: Path) -> list[Path]:
    if name.is_file():
        return [name]
    if name.is_dir():
        found = list(filter(_is_data, name.iterdir()))
    elif name.exists():
        raise ShardError(f"{name} is a pipe or a device, which cannot be read twice: save the data to a file")
    else:
        found = [Path(match) for match in glob.glob(str(name), recursive=True)]
    if not (files := [path for path in found if not path.is_dir()]):
        raise ShardError(f"{name} has no {', '.join(_SUFFIXES)} file" if name.is_dir() else f"{name} is missing")
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except ShardError:
        raise
    except Exception as error:  # numpy, torch and pickle raise all kinds
        refused = "Weights only load failed" in str(error)  # its text advises turning the check off
        cause = "it is not a plain tensor or list of texts" if refused else first_line(error)
        raise ShardError(f"Cannot read {path}: {cause}") from error


def _items(path: Path, content: Any, at: Position) -> Iterator[Row]:
    for index in range(at.row, len(content)):
        item, after = content[index], at._replace(row=index + 1)
        item = item.numpy() if isinstance(item, torch.Tensor) else item
        if isinstance(item, str):
            yield Row(path, after, item, len(item))
        elif not (isinstance(item, np.ndarray) and item.ndim == 1 and item.dtype.kind in "iu"):
            yield Row(path, after, None, 0, "It is neither a text nor a row of token ids")
        elif item.nbytes > 2 * LINE_LIMIT:
            yield Row(path, after, None, 0, f"It has {len(item)} tokens: save one prompt or text in each row")
        else:
            tokens = item.astype(np.int64)  # the copy is what reads the mapped pages
            real = np.flatnonzero(tokens >= 0)  # negative ids at either end are padding
            yield Row(path, after, tokens[real[0] : real[-1] + 1] if len(real) else tokens[:0], 4 * len(tokens))


def _lines(path: Path, at: Position) -> Iterator[Row]:
    with path.open("rb") as file:
        start = file.read(4)
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in start:
            raise ShardError(f"{path} is not JSON Lines in UTF-8: it is UTF-16, compressed or binary")
        file.seek(at.offset)
        for number in count(at.row + 1):
            if not (line := file.readline(LINE_LIMIT + 1)):
                return
            rest, value, problem = line, None, None
            if len(line) > LINE_LIMIT:
                problem = f"The line is over the limit of {LINE_LIMIT} bytes"
                while rest and not rest.endswith(b"\n"):
                    rest = file.readline(LINE_LIMIT)
            else:
                try:
                    if not (text := line.decode("utf-8-sig").strip()):
                        continue
                    value = json.loads(text)
                except UnicodeDecodeError as error:
                    problem = f"Byte {error.start + 1} is not UTF-8"
                except json.JSONDecodeError as error:
                    problem = f"It is not one JSON value on one line: {error.msg} (character {error.pos + 1})"
                except (ValueError, RecursionError):
                    problem = "It is nested too deeply, or holds too long a number"
            yield Row(path, at._replace(row=number, offset=file.tell()), value, len(line), problem)


def _in_runs(rows: Iterator[Row]) -> Iterator[list[Row]]:
    run, size = [], 0
    try:
        for row in rows:
            run.append(row)
            size += row.size
            if len(run) == _RUN_ROWS or size >= _RUN_BYTES:
                yield run
                run, size = [], 0
    except ShardError:
        yield run  # the rows before an error are good
        raise
    yield run


def without_padding(tokens: np.ndarray, pad: int | None, end: int | None) -> np.ndarray:
    """Where the tokenizer pads with its end token, one stays at each side that has any."""
    real, kept = np.flatnonzero(tokens != pad), int(pad == end)
    return tokens[max(real[0] - kept, 0) : real[-1] + 1 + kept] if len(real) else tokens[:kept]
