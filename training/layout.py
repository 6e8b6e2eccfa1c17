"""Measures a model and the machine for the placement."""

from collections.abc import Sequence
from typing import Any

from configs.settings import Settings
from loaders.budget import Limits
from loaders.errors import CapacityError
from loaders.plan import Shape, find_gpus
from training.groups import Group, Weight
from training.options import TuneOptions
from training.parameters import held_type
from training.placement import Block, Device, Work

_RUNTIME_BYTES = 192 << 20  # kernels, autograd, the data's pool, and what the allocator keeps
_GPU_SHARE = 0.9  # of free memory; the rest is for the libraries' workspaces and for fragments


def free_ram(settings: Settings) -> int:
    budget = Limits(settings.memory).budget()
    return budget.usable - budget.private - _RUNTIME_BYTES


def find_devices(settings: Settings, options: TuneOptions) -> tuple[list[Device], bool]:
    """With whether products are in bf16."""
    gpus = [] if options.device == "cpu" else find_gpus(settings.gpu_memory)
    if options.device == "cuda" and not gpus:
        raise CapacityError("--device cuda: there is no CUDA GPU")
    devices = [Device(str(gpu.device), int(gpu.free_bytes * _GPU_SHARE)) for gpu in gpus]
    native = bool(gpus) and all(gpu.has_bf16 for gpu in gpus)
    autocast = native if options.precision == "auto" else options.precision == "bf16"
    return devices or [Device("cpu", free_ram(settings))], autocast


def measure_blocks(weights: Sequence[Weight], groups: Sequence[Group], options: TuneOptions) -> list[Block]:
    def held_bytes(weight: Weight) -> int:
        if weight.kind == "small" and options.train_norms:
            return 16 * weight.original.numel()
        return weight.original.numel() * held_type(weight, quantize=options.quantize, autocast=False).itemsize

    rotating = {id(weight) for group in groups for weight in group.weights}
    blocks = []
    for name in dict.fromkeys(["", *(weight.block for weight in weights)]):
        own = [weight for weight in weights if weight.block == name]
        sizes = {group.name: group.size for group in groups if group.weights[0].block == name}
        largest = max((weight.original.numel() for weight in own if id(weight) in rotating), default=0)
        blocks.append(Block(name, sum(map(held_bytes, own)), sizes, largest))
    return blocks


def measure_work(model: Any, length: int, options: TuneOptions, *, autocast: bool, on_cpu: bool) -> Work:
    config, shape = model.config.get_text_config(), Shape.of(model.config)
    # Autograd keeps about a quarter more than the widest moment of inference holds, and up to 5/8 more of experts.
    token_bytes = shape.activation_bytes * (13 if shape.routed_share < 1 else 10) // 8
    token_bytes = token_bytes * 3 // 4 if autocast else token_bytes
    drops = any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop"))
    if config._attn_implementation != "sdpa" or (drops and on_cpu):  # then attention keeps its scores
        token_bytes += 16 * getattr(config, "num_attention_heads", 1) * length
    boundary = 4 * model.get_input_embeddings().weight.shape[-1]
    sizes = (length * token_bytes, length * boundary, length * 12 * shape.vocabulary)
    return Work(*sizes, options.batch_size, 1 if options.quantize else 2, autocast)
