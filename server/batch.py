"""`tierserve batch`: keeps the engine full from the input's rows, and writes their answers in order."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from huggingface_hub.utils import tqdm

from configs.settings import Settings, SettingsError
from engine.request import STEP_FAILED, RequestError
from loaders.jobs import JobError, data_fingerprint, fingerprint, model_fingerprint
from loaders.shards import Row, Shards, supplies
from loaders.source import Source
from server.batch_output import Output
from server.batch_rows import Answer, Routes, custom_id, read_parameters
from server.service import Service

log = logging.getLogger("tierserve")
_LARGEST_BATCH = 1024  # the scheduler takes fewer where the budget holds fewer
_PREFIX_CACHE = 64 << 20  # running rows share prefixes anyway, and a server's share would fill with finished rows
_RUNNING_BYTES = 4 << 20  # of the rows in the engine: about a million tokens
_HELD_ROWS, _HELD_BYTES = 16_384, 32 << 20  # of answers that wait for an earlier row's


def run_batch(settings: Settings, names: list[str], path: Path, parameters_text: str) -> None:
    try:
        parameters = read_parameters(parameters_text)
    except RequestError as error:
        raise SettingsError(f"--parameters: {error}") from error
    shards = Shards(names)
    if any(supplies(name, path) for name in names):
        raise JobError(f"{path} is among the input: put the output elsewhere")
    total = sum(1 for _ in shards.rows())
    with closing(Output(path, _fingerprint(settings, shards, parameters))) as output:
        if output.rows:
            log.info("%s has %d of the %d rows already", path, output.rows, total)
        if output.rows < total:
            with closing(Service(_for_throughput(settings))) as service, closing(shards.rows()) as rows:
                service.load()
                started, before = time.monotonic(), output.rows
                with tqdm(total=total, initial=output.rows, unit="row", mininterval=0.5, smoothing=0) as bar:
                    asyncio.run(_Feeder(service, parameters, output, bar).run(islice(rows, output.rows, None)))
                output.sync()
                log.info("Answered %d rows in %.1f seconds", output.rows - before, time.monotonic() - started)
        log.log(
            logging.WARNING if output.errors else logging.INFO, "%s: %d rows, %d errors", path, total, output.errors
        )


def _fingerprint(settings: Settings, shards: Shards, parameters: dict[str, Any]) -> str:
    """Of all that decides the answers. Memory, threads and the size of a batch may change between runs."""
    named = Source(settings)
    adapters = [named.another(adapter.partition("=")[2]) for adapter in settings.adapters if "=" in adapter]
    model = model_fingerprint(named, named.base(), *adapters)
    deciding = settings.model_dump(include={"tier", "adapters", "max_context"})
    return fingerprint([data_fingerprint(shards.paths), model, deciding, parameters])


def _for_throughput(settings: Settings) -> Settings:
    defaults = {"max_batch": _LARGEST_BATCH, "prefix_cache": _PREFIX_CACHE}
    unset = {name: value for name, value in defaults.items() if name not in settings.model_fields_set}
    return settings.model_copy(update=unset | {"max_queue": 1 << 30, "pure_tgi": False})


class _Feeder:
    def __init__(self, service: Service, parameters: dict[str, Any], output: Output, bar: tqdm) -> None:
        self._service, self._routes, self._output, self._bar = service, Routes(service, parameters), output, bar
        self._unwritten: deque[tuple[Row, asyncio.Task[Answer]]] = deque()
        self._running = self._running_bytes = self._held_bytes = 0
        self._answered = asyncio.Event()

    async def run(self, rows: Iterator[Row]) -> None:
        for row in rows:
            while self._is_full():
                await self._write_what_is_ready()
            self._running, self._running_bytes = self._running + 1, self._running_bytes + row.size
            self._unwritten.append((row, asyncio.create_task(self._answer(row))))
        while self._unwritten:
            await self._write_what_is_ready()

    def _is_full(self) -> bool:
        """A few more rows than a batch holds are in the engine, so that a place is refilled in the next step."""
        running = self._running >= self._service.settings.max_batch * 9 // 8 + 4 or self._running_bytes > _RUNNING_BYTES
        return running or len(self._unwritten) >= _HELD_ROWS or self._held_bytes > _HELD_BYTES

    async def _answer(self, row: Row) -> Answer:
        try:
            answer = await self._routes.answer(row)
        finally:
            self._running, self._running_bytes = self._running - 1, self._running_bytes - row.size
            self._answered.set()
        self._held_bytes += row.size + len(answer.body)
        self._bar.update()
        return answer

    async def _write_what_is_ready(self) -> None:
        await self._answered.wait()
        self._answered.clear()
        while self._unwritten and self._unwritten[0][1].done():
            row, task = self._unwritten.popleft()
            answer, error = task.result(), None
            if answer.problem:
                # No fault of the row's, so the next run must try it again.
                if fault := self._service.failure or (answer.problem.startswith(STEP_FAILED) and answer.problem):
                    raise JobError(f"{fault}. The same command goes on from row {self._output.rows + 1}")
                code = "server_error" if answer.status and answer.status >= 424 else "invalid_request"
                error = {"code": code, "message": str(row.error(answer.problem))}
                self._bar.set_postfix(errors=self._output.errors + 1, refresh=False)
            fields = {"custom_id": custom_id(row), "source": {"file": str(row.path), "row": row.number}}
            self._output.write(fields, answer.status, answer.body, error)
            self._held_bytes -= row.size + len(answer.body)
