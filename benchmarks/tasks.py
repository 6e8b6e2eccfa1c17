"""Requests of the kinds that people send, for benchmarks in which the text matters."""

import inspect
import random
import statistics
import string
from pydoc_data.topics import topics

PROSE = [
    "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "Explain to a curious teenager why the seasons change, in a few paragraphs.",
    "What should I think about before adopting an older dog? Answer in prose.",
    "Describe a market in a small mountain town on the first morning of winter.",
]

EDITING = [
    f"Rename the argument `s` to `text`, and give the whole function back.\n\n{inspect.getsource(string.capwords)}",
    f"Add type hints to this function, and give the whole function back.\n\n{inspect.getsource(statistics.median)}",
    f"Repeat this passage exactly, but write 'loop' as 'LOOP'.\n\n{' '.join(topics['while'].split()[20:130])}",
    f"Correct any spelling mistakes, and give the whole passage back.\n\n{' '.join(topics['truth'].split()[4:110])}",
]


def long_message(words: int) -> str:
    """A passage that starts at a random place."""
    text = topics["specialnames"].split()
    start = random.randrange(len(text) - words)
    return " ".join(text[start : start + words])
