"""The options of `tierserve tune`. This imports nothing heavy, since `--help` reads it."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9}


def _count(value: Any) -> Any:
    if isinstance(value, str) and (written := re.fullmatch(r"(\d+\.?\d*) ?([kmb])", value.lower())):
        return round(float(written[1]) * _MULTIPLES[written[2]])
    return 1 << 62 if value == "all" else value


class TuneOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    data: list[str] = Field(description="JSON Lines of `text` or `messages`, or token shards: files, folders, patterns")
    output: Path = Field(description="Folder for the tuned model, and for checkpoints until then")
    held_out: list[str] = Field([], description="Data for the held-out loss; the default is a sample of --data")
    held_out_size: int = Field(32, ge=0, description="Most sequences in the held-out loss")
    steps: int | None = Field(None, ge=1, description="Optimiser steps; the default is one pass over the data")
    batch_size: int = Field(8, ge=1, description="Sequences in a step")
    sequence_length: int = Field(1024, ge=2, description="Most tokens in a sequence")
    learning_rate: float | None = Field(
        None, gt=0, description="AdamW's highest rate; the default follows the weights' size and the active share"
    )
    weight_decay: float = Field(0.0, ge=0, description="AdamW's decay, of matrices while they are active")
    seed: int = Field(0, ge=0, lt=2**32, description="Of the data's order, the rotation and dropout")

    active_parameters: Annotated[int | None, BeforeValidator(_count)] = Field(
        None, ge=1, description="Most parameters that train at once, such as 200M, or all; the default fills the budget"
    )
    rotate_every: int | None = Field(
        None, ge=1, description="Steps between rotations; the default is 10, or fewer if all groups need that"
    )
    rotate_fraction: float = Field(0.25, gt=0, le=1, description="Share of the active groups that a rotation freezes")
    quantize: bool = Field(False, description="Hold frozen groups in 8 bits instead of 16")
    train_embeddings: bool = Field(False, description="Let the embeddings, and a head tied to them, take turns too")
    train_norms: bool = Field(False, description="Train norms and the other small parameters at every step")

    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto, cpu, or cuda for every visible GPU")
    precision: Literal["auto", "fp32", "bf16"] = Field(
        "auto", description="Of products: fp32, bf16, or auto for bf16 on GPUs that have it"
    )
    gradient_checkpointing: bool | None = Field(
        None, description="Compute activations again instead of keeping them; the default does so if memory is short"
    )
    evaluate_every: int = Field(100, ge=1, description="Steps between held-out losses")
    checkpoint_every: int = Field(100, ge=1, description="Steps between checkpoints")
    output_dtype: Literal["fp32", "bf16", "fp16"] = Field("fp32", description="Of the saved model: fp32, bf16 or fp16")

    def defining(self) -> dict[str, Any]:
        """Those that must stay the same when a run resumes. The data is compared by its content instead."""
        free = {"device", "precision", "gradient_checkpointing", "evaluate_every", "checkpoint_every", "output_dtype"}
        return self.model_dump(exclude={"data", "output", "held_out", *free})
