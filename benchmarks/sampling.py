"""Milliseconds to draw and write one token for each of 16 clients, from a 150,000-token vocabulary."""

import timeit

import torch
import transformers

from benchmarks.measure import print_table
from compute.sampling import Drawer
from engine.blocks import BlockPool
from engine.generation import TokenByToken
from engine.request import Request, Sampling
from engine.scheduler import Scheduler
from engine.sequence import Work
from engine.text import Vocabulary
from engine.writer import ReplyWriter
from handler import DEFAULTS

_CLIENTS, _WIDTH = 16, 150_000
_CASES = {"Greedy": (Sampling(), 0), "Handler defaults": (Sampling.merge(DEFAULTS), 0)}
_CASES["With 20 logprobs"] = Sampling.merge(DEFAULTS), 20


def milliseconds(vocabulary: Vocabulary, sampling: Sampling, top: int) -> float:
    request = Request(
        prompt=list(range(100, 600)), max_tokens=10**6, sampling=sampling, top_logprobs=top, stop=("\n\n",)
    )
    generations = [TokenByToken(ReplyWriter(request, vocabulary, frozenset(), print)) for _ in range(_CLIENTS)]
    logits, drawer = torch.randn(_CLIENTS, _WIDTH) * 3, Drawer(_CLIENTS)
    scheduler = Scheduler(BlockPool(0, 0), 1, max_batch=1, max_tokens=1, max_rows=1)

    def step() -> None:
        works = [
            Work(sequence, len(sequence.tokens) - 1, len(sequence.tokens), 1)
            for g in generations
            for sequence in g.sequences
        ]
        rows = list(zip(generations, works, logits, strict=True))
        results = drawer([g.draw(work.sequence, work.start, row.data_ptr(), _WIDTH) for g, work, row in rows])
        for index, (generation, work, _) in enumerate(rows):
            generation.record(work, logits, results[index : index + 1], scheduler)

    return min(timeit.repeat(step, number=20, repeat=5)) / 20 * 1000


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens([f"word{number}" for number in range(_WIDTH - len(tokenizer))])
    vocabulary = Vocabulary(tokenizer)
    print_table("ms a step", {"tierserve": {name: milliseconds(vocabulary, *case) for name, case in _CASES.items()}})


if __name__ == "__main__":
    main()
