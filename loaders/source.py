"""Finds a model's files in a folder or on the hub, and downloads no more than is needed."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from configs.settings import Settings
from loaders.errors import CheckpointError, first_line
from loaders.progress import PatientBar

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json")
_SMALL_FILES = (
    *_TOKENIZER_FILES,
    *("config.json", "generation_config.json", "adapter_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("modules.json", "*_Pooling/config.json"),
    *("chat_template.*", "additional_chat_templates/*", "model.safetensors.index.json", "pytorch_model.bin.index.json"),
)


class Source:
    """`folder` holds the model's small files from the start, and each shard once `fetch` has named it."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.name = settings, settings.model
        self.commit: str | None = None
        self._token = settings.token.get_secret_value() if settings.token else None
        self._root = Path(self.name).expanduser()
        if not self._root.is_dir():
            self._root = self._download_small_files()
            self.commit = self._root.name
        self.folder = self._root / settings.subfolder
        self.is_adapter = (self.folder / "adapter_config.json").is_file()
        if not (self.is_adapter or (self.folder / "config.json").is_file()):
            place = PurePosixPath(self.name, settings.subfolder)
            raise CheckpointError(f"{place} has no config.json: name the folder that has it, or pass --subfolder")

    def another(self, name: str, revision: str | None = None) -> "Source":
        return Source(self.settings.model_copy(update={"model": name, "revision": revision, "subfolder": ""}))

    def base(self) -> "Source":
        """The model that holds the weights: this one, unless it is an adapter."""
        if not self.is_adapter or any(self.folder.glob("model*.safetensors*")):
            return self
        config = self.read_json("adapter_config.json")
        if not isinstance(name := self.settings.base_model or config.get("base_model_name_or_path"), str) or not name:
            raise CheckpointError(f"{self.name} is an adapter that names no base model: pass --base-model")
        try:
            return self.another(name, None if self.settings.base_model else config.get("revision"))
        except CheckpointError as error:
            raise CheckpointError(f"{self.name} is an adapter, and needs --base-model: {error}") from error

    @property
    def tokenizer_folder(self) -> Path | None:
        """A trainer's checkpoint folder often leaves the tokenizer in its parent."""
        folders = (self.folder, self._root)
        return next((folder for folder in folders for pattern in _TOKENIZER_FILES if any(folder.glob(pattern))), None)

    def read_json(self, name: str, kind: type = dict) -> Any:
        """A small file's settings, or none if it is absent."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.exists() else kind()
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"Cannot read {path}: {first_line(error)}") from error
        if not isinstance(content, kind):
            raise CheckpointError(f"{path} does not hold a JSON {'object' if kind is dict else 'list'}")
        return content

    def shard_names(self) -> list[str]:
        for single in ("model.safetensors", "pytorch_model.bin"):
            index = f"{single}.index.json"
            # As in transformers, a single file wins over an index that an earlier save left behind.
            if (self.folder / single).exists():
                names = [single]
            elif (self.folder / index).exists():
                names = self._indexed_shards(index)
            elif self._on_hub(single):
                names = [single]
            else:
                continue
            if single.endswith(".bin") and not self.settings.allow_pickle:
                raise CheckpointError(f"{self.name} has only pickled weights: pass --allow-pickle if you trust them")
            return names
        raise CheckpointError(f"{self.name} has no model.safetensors and no model.safetensors.index.json")

    def fetch(self, name: str) -> Path:
        if self.commit and not (self.folder / name).exists():
            with self._explained():
                hub.hf_hub_download(self.name, local_files_only=self.settings.offline, **self._hub_file(name))
        return self.folder / name

    def remote_header(self, name: str) -> dict[str, tuple[str, list[int]]]:
        """Each tensor's dtype and shape in a shard that has not been downloaded."""
        with self._explained():
            tensors = hub.parse_safetensors_file_metadata(self.name, **self._hub_file(name)).tensors
        return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}

    def _indexed_shards(self, index: str) -> list[str]:
        shards = self.read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not shards or not all(isinstance(name, str) for name in shards.values()):
            raise CheckpointError(f"{self.folder / index} has no weight_map from tensors to files")
        for name in shards.values():
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise CheckpointError(f"{self.folder / index} names {name!r}, which is outside the model's folder")
        return sorted(set(shards.values()))

    def _on_hub(self, name: str) -> bool:
        if not self.commit or self.settings.offline or hub.is_offline_mode():
            return False
        with self._explained():
            return hub.file_exists(self.name, **self._hub_file(name))

    def _hub_file(self, name: str) -> dict[str, Any]:
        return {
            "filename": str(PurePosixPath(self.settings.subfolder, name)),
            "revision": self.commit,
            "token": self._token,
        }

    def _download_small_files(self) -> Path:
        if self._root.exists():
            raise CheckpointError(f"{self.name} is a file: name the folder that holds config.json and the weights")
        names = [*_SMALL_FILES, *(["*.py"] if self.settings.trust_remote_code else [])]
        patterns = [*names, *(str(PurePosixPath(self.settings.subfolder, name)) for name in names)]
        with self._explained():
            folder = hub.snapshot_download(
                self.name,
                revision=self.settings.revision,
                token=self._token,
                local_files_only=self.settings.offline,
                allow_patterns=patterns,
                tqdm_class=PatientBar,
            )
        return Path(folder)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except hub_errors.HFValidationError as error:
            hint = ": name a hub model as OWNER/NAME, without its address" * ("://" in self.name)
            raise CheckpointError(f"There is no folder {self.name}{hint}") from error
        except hub_errors.GatedRepoError as error:
            raise CheckpointError(f"{self.name} is gated: accept its terms on the hub, and set HF_TOKEN") from error
        except hub_errors.RevisionNotFoundError as error:
            raise CheckpointError(f"{self.name} has no revision {self.settings.revision}") from error
        except hub_errors.RepositoryNotFoundError as error:
            raise CheckpointError(f"{self.name} is no folder, and no hub model that HF_TOKEN may read") from error
        except Exception as error:  # the hub client passes on its HTTP library's errors too
            cause = f"the hub did not supply it ({first_line(error)}): check its spelling, HF_TOKEN and the network"
            if self.settings.offline or hub.is_offline_mode():
                cause = "is not wholly downloaded: start once without --offline or HF_HUB_OFFLINE"
            raise CheckpointError(f"{self.name} is no folder, and {cause}") from error
