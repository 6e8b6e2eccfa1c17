"""Rates, as every benchmark defines them, and the table that compares them."""

import random
from collections.abc import Mapping
from pydoc_data.topics import topics

from benchmarks.systems import Server

_TEXT = " ".join(" ".join(topics.values()).encode("ascii", "ignore").decode().split())  # Python's own manual


def fresh_prompts(server: Server, count: int, length: int) -> list[list[int]]:
    """Passages that start at random places, so that no cache has seen them."""
    starts = random.sample(range(len(_TEXT) - 10 * length), count)
    return [server.tokenizer.encode(_TEXT[start : start + 10 * length]).ids[:length] for start in starts]


def prefill_rate(server: Server, length: int, repeats: int) -> float:
    return length / min(server.seconds(fresh_prompts(server, 1, length), 1) for _ in range(repeats))


def decode_rate(server: Server, clients: int, length: int, reply_tokens: int, repeats: int) -> float:
    """Tokens after each client's first, over the time that they add to a one-token reply."""
    first, whole = (
        min(server.seconds(fresh_prompts(server, clients, length), count) for _ in range(repeats))
        for count in (1, reply_tokens)
    )
    return clients * (reply_tokens - 1) / (whole - first)


def print_table(
    title: str, rows: Mapping[str, Mapping[str, float]], lower_is_better: tuple[str, ...] = (), *, ratio: bool = True
) -> None:
    """In Markdown. The first row is ours, and the last gives its ratio to the best of the others."""
    ours, *peers = rows.values()
    print(f"\n| {title} | {' | '.join(ours)} |\n|---{'|--:' * len(ours)}|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{row[column]:.4g}' if column in row else '' for column in ours)} |")
    if peers and ratio:
        ratios = []
        for column, figure in ours.items():
            rivals = [peer[column] for peer in peers if column in peer]
            ratios.append(f"{figure / (min if column in lower_is_better else max)(rivals):.2f}x" if rivals else "")
        print(f"| **ratio to best peer** | {' | '.join(ratios)} |", flush=True)
