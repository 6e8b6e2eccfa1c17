"""Progress of slow work, on standard error."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from huggingface_hub.utils import tqdm

Item = TypeVar("Item")


class PatientBar(tqdm):
    """Like the hub's downloads, but shown only once the work has taken a second."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 1, "mininterval": 0.5})


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    return PatientBar(items, desc=description, unit="chunk")
