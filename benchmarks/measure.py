"""Rates, as every benchmark defines them, and the table that compares them."""

import random
from collections.abc import Mapping

from benchmarks.systems import Server

_chance = random.Random()


def fresh_prompts(count: int, length: int) -> list[list[int]]:
    """Random tokens: no cache has seen them, and a dense model takes as long on them as on text."""
    return [[_chance.randrange(100, 30_000) for _ in range(length)] for _ in range(count)]


def prefill_rate(server: Server, length: int, repeats: int) -> float:
    return length / min(server.seconds(fresh_prompts(1, length), 1) for _ in range(repeats))


def decode_rate(server: Server, clients: int, length: int, reply_tokens: int, repeats: int) -> float:
    """Tokens after each client's first, over the time that they add to a one-token reply."""
    first, whole = (
        min(server.seconds(fresh_prompts(clients, length), count) for _ in range(repeats))
        for count in (1, reply_tokens)
    )
    return clients * (reply_tokens - 1) / (whole - first)


def print_table(title: str, rows: Mapping[str, Mapping[str, float]], lower_is_better: tuple[str, ...] = ()) -> None:
    """In Markdown. The first row is ours, and the last gives its ratio to the best of the others."""
    ours, *peers = rows.values()
    print(f"\n| {title} | {' | '.join(ours)} |\n|---{'|--:' * len(ours)}|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{row[column]:.4g}' if column in row else '' for column in ours)} |")
    if peers:
        ratios = []
        for column, figure in ours.items():
            rivals = [peer[column] for peer in peers if column in peer]
            ratios.append(f"{figure / (min if column in lower_is_better else max)(rivals):.2f}x" if rivals else "")
        print(f"| **ratio to best peer** | {' | '.join(ratios)} |", flush=True)
