"""Builds transformers' own model, tokenizer and config from a source."""

import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from loaders.checkpoint import Checkpoint
from loaders.errors import CheckpointError, LoadError, first_line
from loaders.lazy import LazyTensor
from loaders.source import Source
from loaders.weights import Weights

log = logging.getLogger("tierserve")


@contextmanager
def explained(what: str, source: Source) -> Iterator[None]:
    """transformers raises all kinds of exception for files that it cannot use."""
    try:
        yield
    except (LoadError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise CheckpointError(
                f"{source.name} ships its own code: pass --trust-remote-code if you trust it"
            ) from error
        raise CheckpointError(f"Cannot load the {what} of {source.name}: {first_line(error)}") from error


@contextmanager
def _in_plain_utf8(folder: Path) -> Iterator[Path]:
    """The folder, or a view of it. transformers refuses a byte-order mark in JSON, and puts a template's in prompts."""
    encodings = {}
    for path in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        with path.open("rb") as file:
            encodings[path] = json.detect_encoding(file.read(4))
    if set(encodings.values()) <= {"utf-8"}:
        yield folder
        return
    with tempfile.TemporaryDirectory() as view:
        for path in folder.iterdir():
            if path in encodings:
                Path(view, path.name).write_text(path.read_text(encodings[path]), "utf-8")
            else:
                Path(view, path.name).symlink_to(path.absolute())
        yield Path(view)


def load_config(source: Source) -> Any:
    stated = source.read_json("config.json")
    if quantized := stated.get("quantization_config"):
        method = quantized.get("quant_method", "bitsandbytes") if isinstance(quantized, dict) else quantized
        remedy = "serve the 16-bit original, with --tier cpu-int8 or cpu-int4 for a small one"
        raise CheckpointError(f"{source.name} is already quantised ({method}): {remedy}")
    with explained("config", source), _in_plain_utf8(source.folder) as folder:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=source.settings.trust_remote_code)


def stated_context(config: Any) -> int | None:
    """The most tokens that the model is made for."""
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    stated = (getattr(config.get_text_config(), name, None) for name in names)
    return next((value for value in stated if isinstance(value, int) and value > 0), None)


def load_text_settings(named: Source, base: Source, config: Any) -> tuple[Any, dict[str, Any]]:
    """The tokenizer and the generation config. An adapter's own come before its base's."""
    tokenizer = load_tokenizer(named if named.tokenizer_folder else base, config)
    return tokenizer, base.read_json("generation_config.json") | named.read_json("generation_config.json")


def load_tokenizer(source: Source, config: Any) -> Any:
    if not source.tokenizer_folder:
        raise CheckpointError(f"{source.name} has no tokenizer: save the base model's there with save_pretrained")
    trusted = source.settings.trust_remote_code
    source.read_json("tokenizer_config.json")  # the one that people edit; transformers would not say which is broken
    with explained("tokenizer", source), _in_plain_utf8(source.tokenizer_folder) as folder:
        return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trusted)


def _model_class(source: Source, config: Any) -> Any:
    remote = getattr(config, "auto_map", {}).get("AutoModelForCausalLM")
    if remote and source.settings.trust_remote_code:
        return transformers.dynamic_module_utils.get_class_from_dynamic_module(remote, source.folder)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise CheckpointError(f"{source.name} is a {config.model_type} model, not a decoder-only language model")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def build_model(source: Source, config: Any, checkpoint: Checkpoint, weights: Weights) -> Any:
    """Its matrices stay in their files. transformers' loader renames, merges and ties them, and makes the buffers."""
    tensors = {name: LazyTensor.of(weights, entry) for name, entry in checkpoint.entries.items()}
    with explained("weights", source), _quiet():
        model_class = _model_class(source, config)
        if model_class.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            experts_implementation="eager",
            generation_config=transformers.GenerationConfig(),
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,  # or on a GPU it would download code from the hub, and run it
        )
    if missing := sorted(report["missing_keys"]):
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise CheckpointError(f"{source.name} lacks the weight {missing[0]}{more}: save the whole model again")
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise CheckpointError(f"{name} is {list(found)} in {source.name}, but config.json implies {list(expected)}")
    if unused := sorted(report["unexpected_keys"]):
        log.warning("The model does not use %d of the checkpoint's tensors, such as %s", len(unused), unused[0])
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if getattr(config, "tie_word_embeddings", False) and head is not None and head.weight is not table.weight:
        log.warning("config.json ties the output head to the embedding, but both are stored and differ: using both")
    return model.eval().requires_grad_(False)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers' load report and its progress bar; we report the same in a line."""
    controls = transformers.utils.logging
    level, hook = controls.get_verbosity(), controls.set_tqdm_hook(_no_bar)
    controls.set_verbosity_error()
    try:
        yield
    finally:
        controls.set_verbosity(level)
        controls.set_tqdm_hook(hook)


def _no_bar(make_bar: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return make_bar(*args, **kwargs | {"disable": True})
