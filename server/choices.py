"""Several replies to one prompt. The prefix cache lets them share its prefill."""

from collections.abc import Sequence
from dataclasses import replace

from engine.request import Reply, Request


def repeated(request: Request, count: int) -> list[Request]:
    """The first keeps the seed, so it is the reply that a request for one would get."""
    seed = request.sampling.seed
    seeds = [None if seed is None else (seed + index * 0x9E3779B97F4A7C15) % 2**64 for index in range(1, count)]
    return [request, *(replace(request, sampling=replace(request.sampling, seed=other)) for other in seeds)]


def best_first(replies: Sequence[Reply]) -> list[Reply]:
    return sorted(replies, key=lambda reply: -sum(t.logprob or 0 for t in reply.tokens) / max(len(reply.tokens), 1))
