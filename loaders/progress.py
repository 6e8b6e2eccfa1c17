"""Progress of slow work, on standard error."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from huggingface_hub.utils import tqdm

Item = TypeVar("Item")


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    """Shows a bar like the hub's downloads, but only once the work has taken a second."""
    return tqdm(items, desc=description, unit="chunk", delay=1, mininterval=0.5)
