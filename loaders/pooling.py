"""How a model's hidden states become one embedding, as sentence-transformers records it."""

from dataclasses import dataclass

from loaders.source import Source

_FLAGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "weightedmean_tokens": "weightedmean"}


@dataclass(frozen=True)
class Pooling:
    mode: str = "lasttoken"  # the only token of a causal model that has seen the whole text
    normalised: bool = True
    obstacle: str | None = None  # why we cannot follow the model's own recipe


def read_pooling(source: Source) -> Pooling:
    listed = [module for module in source.read_json("modules.json", list) if isinstance(module, dict)]
    paths = {str(module.get("type")).rpartition(".")[2]: str(module.get("path")) for module in listed}
    if "Pooling" not in paths or ".." in paths["Pooling"] or paths["Pooling"].startswith("/"):
        return Pooling()
    config = source.read_json(f"{paths['Pooling']}/config.json")
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    mode = str(config.get("pooling_mode") or "+".join(_FLAGS.get(flag, flag) for flag in flags))
    unknown = sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"} | {mode} - {"lasttoken", *_FLAGS.values()})
    return Pooling(mode, "Normalize" in paths, f"This model's pooling uses {unknown[0]!r}" if unknown else None)
