"""Whole models on the GPU tiers, against transformers."""

import logging
import sys
import weakref
from unittest.mock import Mock

import pytest
import torch

from benchmarks.logits import logits_of
from compute.gpu import attention, product
from compute.pages import Pages
from configs.settings import SettingsError, load_settings
from engine.assembly import assemble
from engine.request import GenerationError, Request, Sampling
from loaders.errors import CapacityError
from loaders.gpu_weights import GpuWeights
from loaders.uploads import pin
from tests.architectures import greedy
from tests.gpu.cards import DEVICE, REAL, card
from tests.test_adapters import assert_follows, save_adapter
from tests.test_architectures import CASES
from tests.tiny import random_prompts, reference_model, save_tiny, tiny_config

CONTEXT = 256 if REAL else 24  # the interpreter is slow
LENGTHS = (150, 3, 18) if REAL else (14, 1)


@pytest.fixture(autouse=True)
def _fewer_interpreted_programs(monkeypatch):
    if not REAL:
        monkeypatch.setattr("engine.runners.gpu.checks._LENGTH", 4)
        monkeypatch.setattr("engine.runners.gpu.checks._ROWS", 1)
        monkeypatch.setattr(attention, "_FEW_TOKENS", 1)


def small(folder, model_type="llama", dtype=torch.bfloat16, **overrides):
    layers = {} if REAL or "layer_types" in overrides else {"num_hidden_layers": 2}
    return save_tiny(folder, tiny_config(model_type, **layers | overrides), dtype)


def served(folder, tier="gpu-fp16", **flags):
    return assemble(load_settings(model=str(folder), tier=tier, max_context=CONTEXT, **flags))


def check_logits(parts, folder, tolerance=0.03):
    reference, prompts = reference_model(folder), random_prompts(*(min(n, parts.context - 8) for n in LENGTHS))
    parts.scheduler.max_tokens = 70 if REAL else 12
    for prompt, logits in zip(prompts, logits_of(parts, prompts), strict=True):
        expected = reference(input_ids=torch.tensor([prompt]), use_cache=False).logits[0]
        # By the middle token, since rounding can send one to another expert.
        assert ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median() < tolerance


_INTERPRETED = ("qwen3", "gemma2", "gpt2", "mixtral", "gpt_neox", "mamba")


@pytest.mark.parametrize(
    ("model_type", "overrides", "runner"), [case for case in CASES if REAL or case[0] in _INTERPRETED]
)
def test_architecture_matches_transformers_in_16_bits(tmp_path, model_type, overrides, runner):
    parts = served(small(tmp_path, model_type, **overrides))
    refused = parts.findings.passed_over.keys() & {"Triton products", "sampling on the GPU", "grouped experts"}
    assert (parts.runner.name, refused) == (runner, set()), parts.findings.passed_over
    check_logits(parts, tmp_path, 0.05)
    if REAL and (runner == "fused" or model_type in ("cohere", "gpt_neox")):
        assert parts.runner.graphed, parts.findings.passed_over
    if REAL and runner == "fused":
        assert parts.runner.invariant == parts.findings.anatomy.wholly_ours


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_8_bit_weights_and_experts_follow_transformers(tmp_path, model_type):
    parts = served(small(tmp_path, model_type), "gpu-int8")
    types = {stored.name: matrix.whole.values.dtype for stored, matrix in parts.model.gpu.matrices.items()}
    exact = {name for name, dtype in types.items() if dtype != torch.int8}
    assert all(name.endswith(("lm_head.weight", "embed_tokens.weight", "gate.weight")) for name in exact)
    assert parts.runner.name == "fused"
    assert parts.model.module.config._experts_implementation == ("eager" if model_type == "llama" else "grouped_mm")
    check_logits(parts, tmp_path, 0.06)


@pytest.mark.parametrize("tier", ["gpu-int8", "gpu-fp16"])
def test_the_libraries_serve_where_triton_cannot(llama, describe, tier):
    describe(card(has_triton=False))
    parts = served(llama, tier)
    assert (parts.runner.name, parts.drawer.device.type) == ("general", "cpu")
    check_logits(parts, llama, 0.08)


def test_a_triton_that_lacks_what_our_kernels_import_gives_way_and_says_so(llama, monkeypatch, caplog):
    for name in ("engine.runners.gpu.choice", "compute.gpu.launch"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.delattr(sys.modules["triton.language.extra.cuda"], "gdc_wait")
    parts = served(llama)
    assert parts.runner.name == "general"
    assert "gdc_wait" in parts.findings.passed_over["Triton products"]
    assert "fast paths are off" in caplog.text


def test_a_wrong_fast_path_gives_way_and_says_so(tmp_path, monkeypatch, caplog):
    folder = small(tmp_path)
    monkeypatch.setattr("engine.runners.gpu.fused.attention", lambda *given: attention.attention(*given).flip(0))
    assert served(folder).runner.name == "packed"
    monkeypatch.setattr(
        product, "added", lambda sums: sums.sum(0) + (torch.arange(sums.shape[1]) == 99)[:, None].to(sums)
    )
    with caplog.at_level(logging.WARNING):
        parts = served(folder)
    assert parts.runner.name == "general"
    assert "Triton products" in caplog.text
    check_logits(parts, folder)


@pytest.mark.parametrize(
    ("model_type", "dtype", "ram"),
    [("llama", None, 1 << 30), ("llama", None, 100_000), ("gpt2", torch.float32, 0), ("mixtral", None, 200_000)],
)
def test_streamed_weights_give_the_resident_ones_logits(tmp_path, describe, monkeypatch, model_type, dtype, ram):
    folder = small(tmp_path / "model", model_type, dtype or (torch.bfloat16 if REAL else torch.float16))
    prompts, resident = random_prompts(9, 2), served(folder)
    expected, size = logits_of(resident, prompts), resident.memory_figures()["weight_bytes"]
    monkeypatch.setattr("loaders.plan.LEAST_GPU_BYTES", 0)
    monkeypatch.setattr("loaders.gpu_layout.PIECE_BYTES", 8192)
    for module in ("gpu_layout", "ring", "uploads"):  # or the ring would be larger than the model
        monkeypatch.setattr(f"loaders.{module}.AHEAD", 2)
    monkeypatch.setattr("loaders.tiers.pinned_room", lambda budget: ram * size // 400_000)
    describe(card(size * 3 // 4))
    parts = served(folder, offload_folder=tmp_path / "offload")
    for _ in range(2):
        before = parts.memory_figures()
        torch.testing.assert_close(logits_of(parts, prompts), expected, atol=0.05, rtol=0)
    figures = parts.memory_figures()
    assert 0 < figures["gpu_bytes"] < figures["weight_bytes"]
    assert (figures["resident_bytes"] > 0, figures["bytes_read"] > 0) == (ram > 0, ram < 1 << 30)
    assert bool(list(tmp_path.glob("offload/weights/*"))) == (dtype is not None)
    if model_type == "llama":  # each streamed byte crosses once in a pass
        assert figures["bytes_uploaded"] - before["bytes_uploaded"] == figures["weight_bytes"] - figures["gpu_bytes"]


def test_ram_that_cannot_be_pinned_is_used_as_it_is(monkeypatch, caplog):
    runtime, kernel = Mock(), Mock(side_effect=RuntimeError("CUDA error: out of memory"))
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch, "ones", kernel)
    pin(Pages(1 << 20), 1 << 20, torch.device("cuda", 0))
    assert "1 MiB of RAM cannot be pinned" in caplog.text
    assert (kernel.call_count, runtime.cudaHostUnregister.call_count) == (1, 0)


@pytest.mark.gpu
def test_the_card_computes_and_copies_after_a_refusal_to_pin(caplog):
    pages = Pages(1 << 20)
    for _ in range(2):  # CUDA refuses to pin a range twice
        pin(pages, 1 << 20, DEVICE)
    assert "cannot be pinned" in caplog.text
    assert pages.bytes.fill_(1).to(DEVICE).sum() == 1 << 20


@pytest.mark.parametrize("model_type", ["llama", "gpt_neox"])
def test_layers_go_to_cards_in_proportion_to_their_free_memory(tmp_path, describe, monkeypatch, model_type):
    """Beside a real card the second is RAM, so that every move between them is needed."""
    folder = save_tiny(tmp_path, tiny_config(model_type, num_hidden_layers=8 if REAL else 4))
    monkeypatch.setattr("loaders.plan._fewest", lambda gpus, wanted: gpus)
    describe(card(100 << 20), card(300 << 20, torch.device("cpu"), has_triton=not REAL))
    parts = served(folder)
    first, second = (held.total_bytes for held in parts.model.gpu._held)
    assert 0.15 < first / (first + second) < 0.45
    check_logits(parts, folder)


def test_a_tier_that_runs_out_while_loading_frees_everything_and_hands_over(llama, describe, monkeypatch):
    held, build = [], GpuWeights.__init__

    def run_out(self, *given):
        build(self, *given)
        held.append(weakref.ref(next(iter(self.matrices.values())).whole.values))
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    monkeypatch.setattr(GpuWeights, "__init__", run_out)
    parts = served(llama, "gpu-int8,gpu-fp16,cpu-fp32")
    assert parts.model.passed_over.keys() == {"gpu-int8", "gpu-fp16"}
    assert [reference() for reference in held] == [None, None]
    check_logits(parts, llama, 1e-4)
    with pytest.raises(CapacityError, match="gpu-int8: CUDA out of memory"):
        served(llama, "gpu-int8")


def test_a_tier_with_no_room_for_a_kv_cache_hands_over(llama, monkeypatch):
    monkeypatch.setattr("engine.gpu_setup.gpu_room", lambda device, limit: 1000)
    parts = served(llama, "gpu-fp16,cpu-fp32")
    assert "KV cache" in parts.model.passed_over["gpu-fp16"]
    check_logits(parts, llama, 1e-4)


def test_running_out_while_serving_fails_only_the_request_that_cannot_fit(llama, start, monkeypatch):
    engine, prompts = start(llama), random_prompts(90, 40, 5, 70)
    requests = [Request(prompt=prompt, max_tokens=6, ignore_eos=True) for prompt in prompts]
    expected, run = [reply.tokens for reply in engine.generate(requests)], engine.parts.runner.run

    def cramped(works):
        if len(works) > 2 or any(work.sequence.tokens[0] == 3 for work in works):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(works)

    monkeypatch.setattr(engine.parts.runner, "run", cramped)
    failures = []
    engine.submit([Request(prompt=[3] * 50, max_tokens=2)], [failures.append])
    assert [reply.tokens for reply in engine.generate(requests)] == expected
    assert [type(failure) for failure in failures] == [GenerationError]


def test_a_model_that_overflows_moves_to_a_wider_tier(tmp_path):
    folder = small(tmp_path, dtype=torch.float32)
    model = reference_model(folder)
    model.model.norm.weight.data *= 1e6  # past fp16
    model.save_pretrained(folder)
    parts = served(folder, "gpu-fp16,cpu-fp32")
    assert "not finite" in parts.model.passed_over["gpu-fp16"]
    check_logits(parts, folder, 1e-4)


def test_a_card_that_cannot_compute_hands_over(llama, describe, monkeypatch):
    describe(card(has_triton=False))
    monkeypatch.setattr("compute.gpu.matrix.Slab.plain_product", Mock(side_effect=RuntimeError("no kernel image")))
    assert served(llama, "gpu-fp16,cpu-fp32").model.passed_over == {"gpu-fp16": "no kernel image"}


def test_a_lasting_fault_of_the_card_stops_the_engine(llama, describe, start, monkeypatch):
    describe(card(has_triton=False))
    engine, fault = start(llama, tier="gpu-fp16"), Mock(side_effect=RuntimeError("an illegal memory access"))
    with monkeypatch.context() as broken:
        broken.setattr(engine.parts.runner, "run", fault)
        broken.setattr(torch.get_device_module(DEVICE), "synchronize", fault)
        with pytest.raises(GenerationError):
            engine.generate([Request(prompt=[5, 6], max_tokens=2)])
    assert engine.failure


def test_an_adapter_that_is_the_model_keeps_the_fast_paths_after_a_hand_over(tmp_path, start, monkeypatch):
    folder, adapted = save_adapter(small(tmp_path / "base"), tmp_path / "adapter")
    drawer = Mock(side_effect=[torch.OutOfMemoryError("CUDA out of memory"), None])
    monkeypatch.setattr("engine.runners.gpu.choice.FastPaths.drawer", drawer)
    engine, [prompt] = start(folder, tier="gpu-int8,gpu-fp16", max_context=CONTEXT), random_prompts(6)
    assert (engine.parts.model.plan.tier, engine.parts.runner.name) == ("gpu-fp16", "fused")
    [reply] = engine.generate([Request(prompt=prompt, max_tokens=2, score_prompt=True)])
    assert_follows(adapted, reply, prompt, 0.1)


def test_batches_cached_prompts_and_drafts_leave_replies_unchanged(tmp_path, start):
    folder, prompts = small(tmp_path / "model"), [[7, 8, 9] * 6, *random_prompts(3)]
    count, flags = 60 if REAL else 4, {"tier": "gpu-fp16", "max_context": CONTEXT}
    sampling = Sampling(temperature=0.8, top_p=0.9, seed=1)
    requests = [Request(prompt=p, max_tokens=count, ignore_eos=True, sampling=sampling) for p in prompts]
    plain = start(folder, speculate="off", **flags)
    alone = [[token.id for token in plain.generate([request])[0].tokens] for request in requests]
    again = plain.generate(requests)
    assert [[token.id for token in reply.tokens] for reply in again] == alone
    assert again[0].finish.cached_tokens == 16
    drafted = start(folder, speculate=str(folder), **flags)
    drafted.parts.speculator._costs.token_worth = lambda sequences: 100.0
    drafted.parts.speculator._costs.note_decode = lambda *_: None
    assert [[token.id for token in reply.tokens] for reply in drafted.generate(requests)] == alone
    assert drafted.parts.speculator.accepted > 0
    with pytest.raises(SettingsError, match="needs a CPU tier"):
        served(folder, speculate="self")


@pytest.mark.parametrize("model_type", ["llama", "cohere"] if REAL else ["llama"])
def test_an_adapter_and_the_base_are_served_together_and_apart(tmp_path, start, model_type):
    base, [prompt] = small(tmp_path / "base", model_type), random_prompts(6)
    folder, adapted = save_adapter(base, tmp_path / "adapter")
    engine = start(base, tier="gpu-fp16", max_context=CONTEXT, adapters=f"one={folder}")
    models = {"one": adapted, None: reference_model(base)}
    for names in (["one", None], ["one"], [None]):
        requests = [Request(prompt=prompt, max_tokens=2, score_prompt=True, adapter=name) for name in names]
        for name, reply in zip(names, engine.generate(requests), strict=True):
            assert_follows(models[name], reply, prompt, 0.1)


@pytest.mark.gpu
def test_greedy_replies_beams_embeddings_and_saved_prompts(llama, start, tmp_path):
    prompts, flags = random_prompts(41, 3, 18), {"prefix_cache_disk": "1MB", "offload_folder": tmp_path / "kept"}
    reference, parts = reference_model(llama), served(llama)
    for prompt, reply in zip(prompts, greedy(parts, prompts), strict=True):
        logits = reference(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1, :260]
        assert (logits.max(1).values - logits[range(len(reply)), reply] < 0.1).all()
    gpu, cpu = start(llama, tier="gpu-fp16", **flags), start(llama)
    requests = [Request(prompt=prompts[0], max_tokens=8, beams=3), Request(prompt=prompts[2], max_tokens=0, embed=True)]
    (beams, embedded), (cpu_beams, cpu_embedded) = gpu.generate(requests), cpu.generate(requests)
    scores = [sum(token.logprob for token in reply.tokens) / len(reply.tokens) for reply in (beams, cpu_beams)]
    assert scores[0] == pytest.approx(scores[1], abs=0.15)
    assert torch.cosine_similarity(torch.tensor(embedded.embedding), torch.tensor(cpu_embedded.embedding), 0) > 0.999
    gpu.close()
    [restored] = start(llama, tier="gpu-fp16", **flags).generate(requests[:1])
    assert (restored.finish.cached_tokens, restored.tokens) == (32, beams.tokens)


@pytest.mark.gpu
def test_the_card_s_limit_holds(tmp_path, start, monkeypatch):
    monkeypatch.undo()  # the real card
    config = tiny_config("llama", hidden_size=2048, intermediate_size=8192, num_hidden_layers=8)
    folder, request = save_tiny(tmp_path, config), Request(prompt=random_prompts(99)[0], max_tokens=8, ignore_eos=True)
    torch.cuda.reset_peak_memory_stats(DEVICE)
    engine = start(folder, tier="gpu-fp16", gpu_memory="700MiB")
    [reply] = engine.generate([request])
    assert engine.parts.model.gpu.paging
    assert torch.cuda.max_memory_reserved(DEVICE) <= 700 << 20
    engine.close()
    assert reply.tokens == start(folder, tier="gpu-fp16").generate([request])[0].tokens
