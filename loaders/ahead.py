"""Runs an iterator in a thread, ahead of its reader."""

import queue
import threading
from collections.abc import Generator, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def ahead(items: Iterable[Item], depth: int) -> Generator[Item, None, None]:
    """Has a thread make up to `depth` items before they are asked for. An error comes in its item's place."""
    made: queue.Queue[tuple[Item] | BaseException | None] = queue.Queue(depth)
    abandoned = threading.Event()

    def make() -> None:
        try:
            for item in items:
                made.put((item,))
                if abandoned.is_set():
                    return
            made.put(None)
        except BaseException as error:
            made.put(error)

    thread = threading.Thread(target=make, name="tierserve-shards", daemon=True)
    thread.start()
    try:
        while (event := made.get()) is not None:
            if isinstance(event, BaseException):
                raise event
            yield event[0]
    finally:
        abandoned.set()
        while not made.empty():  # lets the thread's last put through
            made.get()
