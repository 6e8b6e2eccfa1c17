"""Compares a tiny checkpoint, served resident and paged, with transformers."""

import torch

from benchmarks.logits import logits_of
from configs.settings import load_settings
from engine.assembly import assemble
from engine.generation import TokenByToken
from engine.request import Request
from engine.stepper import Stepper
from engine.text import Vocabulary
from engine.writer import ReplyWriter
from tests.tiny import random_prompts, reference_model

LENGTHS, REPLY = (41, 3, 18), 6  # past the window, and cut into steps of 16


def page_everything(parts):
    parts.model.cpu.pager.least_bytes = 0  # or a model smaller than the ring would stay resident
    parts.memory.settle = lambda *_: parts.model.cpu.pager.fit(0)


def greedy(parts, prompts):
    stepper, vocabulary, replies = Stepper(parts), Vocabulary(parts.model.tokenizer), [[] for _ in prompts]
    for prompt, reply in zip(prompts, replies, strict=True):
        stepper.add(
            TokenByToken(ReplyWriter(Request(prompt=prompt, max_tokens=REPLY), vocabulary, frozenset(), reply.append))
        )
    while stepper.generations:
        stepper.step()
    return [[token.id for token in reply.tokens] for [reply] in replies]


def check_against_transformers(folder, **flags):
    """Returns the assembly, so that a caller can see which runner served."""
    reference, prompts = reference_model(folder), random_prompts(*LENGTHS)
    parts = assemble(load_settings(model=str(folder), **flags))
    parts.scheduler.max_tokens = 16
    resident, replies = logits_of(parts, prompts), greedy(parts, prompts)
    for prompt, logits, reply in zip(prompts, resident, replies, strict=True):
        expected = reference(input_ids=torch.tensor([prompt + reply]), use_cache=False).logits[0].float()
        torch.testing.assert_close(logits, expected[: len(prompt)], atol=1e-3, rtol=1e-4)
        assert reply == expected[len(prompt) - 1 : -1, : parts.model.token_count].argmax(1).tolist()
    page_everything(parts)
    assert all(paged.equal(logits) for paged, logits in zip(logits_of(parts, prompts), resident, strict=True))
    figures = parts.model.cpu.pager.figures()
    assert figures["bytes_read"] or not figures["weight_bytes"]  # fp64 has no kernel, and is loaded whole
    return parts
