"""`tierserve tune`: claims the output folder, runs or resumes the steps, reports, and saves the model."""

import json
import logging
import math
import os
import re
import shutil
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
from huggingface_hub.utils import tqdm

from configs.settings import Settings
from loaders.budget import Limits
from loaders.errors import first_line
from loaders.jobs import JobError, data_fingerprint, lock, model_fingerprint
from loaders.shards import Shards
from loaders.source import Source
from training.export import DTYPES, export
from training.options import TuneOptions
from training.store import Store, sync, write_json
from training.tuner import Tuner

log = logging.getLogger("tierserve")
REPORT, CHECKPOINT = "tuning.json", "checkpoint"


def tune(settings: Settings, options: TuneOptions) -> dict[str, Any]:
    """Returns the report, which is also saved beside the model."""
    torch.set_num_threads(settings.threads or Limits().threads())
    # A row of a token stream holds one token more than it teaches.
    data = Shards(options.data, options.sequence_length + 1)
    held_out = Shards(options.held_out, options.sequence_length + 1) if options.held_out else None
    source = Source(settings)
    if source.is_adapter:
        raise JobError(f"{source.name} is an adapter: merge it into its base model, and tune that")
    identity = options.defining() | {
        "model": model_fingerprint(source),
        "data": data_fingerprint(data.paths),
        "held_out": held_out and data_fingerprint(held_out.paths),
    }
    with _claimed(options.output):
        foreign = JobError(f"{options.output} holds other files: name a new or empty folder")
        try:
            store, finished = Store(options.output / CHECKPOINT), (options.output / REPORT).exists()
            report: dict[str, Any] = json.loads((options.output / REPORT).read_bytes()) if finished else {}
            saved = dict(report["job"] if finished else store.state["job"] if store.state else {})
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise foreign from error
        if finished:
            _check_same(identity, saved, options.output)
            log.info("%s already holds the result of this run", options.output)
        else:
            if store.state:
                _check_same(identity, saved, options.output)
            elif any(path.name != CHECKPOINT or _is_foreign(path) for path in options.output.iterdir()):
                raise foreign
            with closing(Tuner(source, data, held_out, store, options)) as tuner:
                report = _train(tuner, store, options, identity)
                _finish(tuner, source, store, options, report)
        store.remove()
    return report


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    descriptor = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock(descriptor := os.open(folder, os.O_RDONLY), folder)
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise JobError(f"Cannot write to {folder}: {first_line(error)}") from error
    except torch.OutOfMemoryError as error:
        remedy = "run it again with --gradient-checkpointing, or start anew with a lower --gpu-memory"
        raise JobError(f"The GPU ran out of memory: {remedy}") from error
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _is_foreign(checkpoint: Path) -> bool:
    """A run that died before its first checkpoint was whole leaves only files of these kinds."""
    return any(path.suffix not in (".tensor", ".part") and path.name[:4] != ".tmp" for path in checkpoint.iterdir())


def _check_same(identity: dict[str, Any], saved: dict[str, Any], folder: Path) -> None:
    for name, value in identity.items():
        if saved.get(name) != value:
            what = name if name in ("model", "data") else f"--{name.replace('_', '-')}"
            raise JobError(f"{folder} belongs to a run with another {what}: name another folder, or delete that one")


def _train(tuner: Tuner, store: Store, options: TuneOptions, identity: dict[str, Any]) -> dict[str, Any]:
    _describe(tuner)
    history: list[dict[str, Any]] = store.state["history"] if store.state else []
    losses: list[float] = store.state["losses"] if store.state else []  # since the last entry of the history
    seconds: list[float] = []

    def evaluate() -> None:
        entry = {"training": statistics.fmean(losses) if losses else None, "held_out": tuner.held_out_loss()}
        shown = [f"{name.replace('_', '-')} loss {loss:.4f}" for name, loss in entry.items() if loss is not None]
        with tqdm.external_write_mode():
            log.info(
                "Step %d of %d: %s", tuner.done, tuner.steps, ", ".join(shown) or "too little data to hold any out"
            )
        history.append({"step": tuner.done, **entry})
        losses.clear()

    if tuner.done:
        log.info("Resuming after step %d", tuner.done)
    elif not history:
        evaluate()
    store.folder.mkdir(exist_ok=True)
    bar = tqdm(total=tuner.steps, initial=tuner.done, unit="step", mininterval=0.5)
    with bar, closing(tuner.batches()) as batches:
        while tuner.done < tuner.steps:
            started = time.perf_counter()
            losses.append(tuner.step(next(batches)))
            seconds.append(time.perf_counter() - started)
            bar.set_postfix(loss=f"{statistics.fmean(losses[-10:]):.4f}", refresh=False)
            bar.update()
            last = tuner.done == tuner.steps
            if last or tuner.done % options.evaluate_every == 0:
                evaluate()
            if last or tuner.done % options.checkpoint_every == 0:
                tuner.save(job=identity, history=history, losses=losses)
    return {
        "job": identity,
        "losses": history,
        "seconds_per_step": statistics.fmean(seconds) if seconds else None,
        "active_parameters": tuner.active_limit,
        "learning_rate": tuner.rate,
        "rotate_every": tuner.rotate_every,
    }


def _describe(tuner: Tuner) -> None:
    placement, total = tuner.placement, sum(group.size for group in tuner.groups)
    log.info(
        "%d groups, with %s parameters: %s active at once, rotating every %d steps, at a rate of %.2g",
        *(len(tuner.groups), f"{total:,}", f"{tuner.active_limit:,}", tuner.rotate_every, tuner.rate),
    )
    log.info(
        "On %s, in %s, %d sequences a pass, gradient checkpointing %s",
        ", ".join(f"{share.device} ({len(share.groups)} groups)" for share in placement.shares),
        *("bf16" if tuner.autocast else "fp32", placement.micro_batch, "on" if placement.checkpointing else "off"),
    )
    if cut := len(tuner.encoder.cut):
        log.warning("%d conversations lose their end to --sequence-length %d", cut, tuner.encoder.length)
    if tuner.steps < tuner.round_steps:
        log.warning(
            "Some groups will get no turn: that takes %d steps, or a higher --rotate-fraction", tuner.round_steps
        )


def _finish(tuner: Tuner, source: Source, store: Store, options: TuneOptions, report: dict[str, Any]) -> None:
    store.ram_bytes = 0
    tuner.parameters.activate([])  # the optimiser's memory is wanted for what follows
    groups = tuner.parameters.movement()
    size, moved, error = (math.hypot(*(g[key] for g in groups.values())) for key in ("size", "moved", "rounding"))
    log.info(
        "The weights have moved by %.3g%% of their size; holding them in %d bits is off by %.3g%%",
        *(100 * moved / size, 8 if options.quantize else 16, 100 * error / size),
    )
    report |= {"moved": moved / size, "rounding": error / size, "conversations_cut": len(tuner.encoder.cut)}
    report["groups"] = {
        name: {"steps": tuner.active_steps[name], **{key: g[key] / (g["size"] or 1) for key in ("moved", "rounding")}}
        for name, g in groups.items()
    }

    staging = store.staging
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    export(tuner.model, tuner.tokenizer, source, tuner.parameters, DTYPES[options.output_dtype], staging)
    tuner.check_source()
    for stale in options.output.iterdir():  # of an attempt that died here
        if re.fullmatch(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?", stale.name):
            stale.unlink()
    # Nothing loads the folder until it has config.json.
    for path in sorted(staging.iterdir(), key=lambda path: path.name == "config.json"):
        shutil.rmtree(options.output / path.name, ignore_errors=True)
        path.replace(options.output / path.name)
    sync(options.output)
    write_json(options.output / REPORT, report)
    log.info("Saved the model in %s", options.output)
