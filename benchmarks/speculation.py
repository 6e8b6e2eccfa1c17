"""What speculation and the prefix cache gain on real requests, beside llama.cpp with the same kind of speculation."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks import systems
from benchmarks.measure import print_table
from benchmarks.paging import limit_argument, paged_peers, uncache
from benchmarks.systems import Server, System, gguf_path, running
from benchmarks.tasks import EDITING, PROSE, long_message

_LLAMA_NGRAMS = ("--spec-type", "ngram-simple")
_LLAMA_ON_SHORT_TEXT = ("--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "8")


def chat_rates(servers: list[Server], tasks: list[str], reply_tokens: int, clients: int = 1) -> list[float]:
    """Greedy tokens after each reply's first, over the time that they add to one-token replies.

    The servers take turns at each task, since a shared machine's memory bandwidth drifts.
    """

    def timed(server: Server, batch: list[str], limit: int) -> tuple[int, float]:
        texts = [f"<|im_start|>user\n{task}<|im_end|>\n<|im_start|>assistant\n" for task in batch]
        bodies = [{"prompt": server.tokenizer.encode(t).ids, "max_tokens": limit, "temperature": 0} for t in texts]
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            replies = list(pool.map(lambda body: server.ask("/v1/completions", body), bodies))
        return sum(reply["usage"]["completion_tokens"] for reply in replies), time.perf_counter() - start

    tokens, seconds = [0] * len(servers), [0.0] * len(servers)
    for batch in (tasks[first : first + clients] for first in range(0, len(tasks), clients)):
        for place, server in enumerate(servers):
            timed(server, batch, 1)  # so that a prompt cache treats the next two alike
            (few, short), (many, long) = timed(server, batch, 1), timed(server, batch, reply_tokens)
            tokens[place] += many - few
            seconds[place] += long - short
    return [count / spent for count, spent in zip(tokens, seconds, strict=True)]


def next_turn(server: Server) -> dict[str, float]:
    def first_token(messages: list[dict[str, Any]]) -> tuple[float, int]:
        start = time.perf_counter()
        usage = server.ask("/v1/chat/completions", {"messages": messages, "max_tokens": 1})["usage"]
        return time.perf_counter() - start, usage["prompt_tokens"]

    chat = [{"role": "user", "content": long_message(1250)}]
    uncached, length = first_token(chat)
    reply = server.ask("/v1/chat/completions", {"messages": chat, "max_tokens": 32})["choices"][0]["message"]
    cached, _ = first_token([*chat, reply, {"role": "user", "content": "Thanks. Could you put that more simply?"}])
    return {"Prompt tokens": length, "Uncached, s": uncached, "Next turn, s": cached, "Times sooner": uncached / cached}


def in_memory(arguments: argparse.Namespace) -> None:
    model, draft = arguments.model, arguments.draft
    crowd = [f"{task} Mention the number {number}." for number in range(4) for task in PROSE]
    sources = {"auto": "auto", "off": "off", "self": "self", Path(draft).name: draft}
    contenders = [
        systems.tierserve(model, "--speculate", source, name=f"tierserve, {name}") for name, source in sources.items()
    ]
    if arguments.llama:
        gguf, small = gguf_path(arguments, "BF16"), str(arguments.gguf / f"{Path(draft).name}-Q8_0.gguf")
        options = {
            "n-grams": (*_LLAMA_NGRAMS, *_LLAMA_ON_SHORT_TEXT),
            Path(draft).name: ("--spec-type", "draft-simple", "-md", small),
        }
        contenders += [
            systems.llama_server(f"llama.cpp, {n}", arguments.llama, gguf, 1, 1024, *o) for n, o in options.items()
        ]
    with ExitStack() as stack:
        servers = [stack.enter_context(running(system, model)) for system in contenders]
        for server in servers:
            server.wait_until_quiet()
        columns = {"Prose": chat_rates(servers, PROSE, 80), "Editing": chat_rates(servers, EDITING, 120)}
        columns["Prose, 16 clients"] = chat_rates(servers[:2], crowd, 64, 16)
        rows = {
            system.name: {name: rates[place] for name, rates in columns.items() if place < len(rates)}
            for place, system in enumerate(contenders)
        }
        print_table(Path(model).name, rows, ratio=False)
        print_table("Prefix cache", {contenders[0].name: next_turn(servers[0])})


def paged(arguments: argparse.Namespace) -> None:
    def measure(system: System) -> dict[str, float]:
        uncache(arguments)
        with running(system, arguments.model, arguments.limiter.format(mib=arguments.mib)) as server:
            server.wait_until_quiet()
            return {"Prose": chat_rates([server], *(PROSE[:1], 20) if system.slow else (PROSE, 80))[0]}

    contenders = [
        systems.tierserve(arguments.model),
        *paged_peers(arguments, arguments.mib, *_LLAMA_NGRAMS, *_LLAMA_ON_SHORT_TEXT),
    ]
    print_table(
        f"{Path(arguments.model).name}, {arguments.mib} MiB", {system.name: measure(system) for system in contenders}
    )


def main() -> None:
    parser = systems.common_arguments(__doc__)
    limit_argument(parser)
    parser.add_argument("--mib", type=int, help="run under this memory limit, with default settings")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    paged(arguments) if arguments.mib else in_memory(arguments)


if __name__ == "__main__":
    main()
