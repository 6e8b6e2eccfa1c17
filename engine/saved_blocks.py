"""Moves cached blocks between the KV cache and the disk."""

import torch

from compute.jit import kernel_version
from compute.kv_cache import PagedCache
from configs.settings import Settings
from engine.blocks import BlockPool
from loaders.block_store import BlockStore
from loaders.tiers import LoadedModel


class SavedBlocks:
    def __init__(self, settings: Settings, model: LoadedModel, cache: PagedCache, pool: BlockPool) -> None:
        made_by = [
            kernel_version(),
            model.plan.tier,
            str(model.gpu and model.gpu.dtype),
            model.module.config.to_json_string(),
            *model.identity,
        ]
        self._store = BlockStore(settings.offload_folder, settings.prefix_cache_disk, "\n".join(made_by))
        self._cache, self._pool = cache, pool
        self._content = torch.empty(cache.block_bytes, dtype=torch.uint8)
        self._unsaved: dict[bytes, None] = {}  # oldest first

    def restore(self, key: bytes) -> int | None:
        """A block that the caller now uses, or None."""
        if key not in self._store or self._pool.available < 1:
            return None
        if not self._store.read(key, self._content.numpy().data):
            return None
        block = self._pool.take()
        self._cache.write(block, self._content)
        self._pool.publish(key, block)
        return block

    def note(self, keys: list[bytes]) -> None:
        """These blocks are whole, and should be saved when there is time."""
        self._unsaved |= dict.fromkeys(keys)
        if len(self._unsaved) > 2 * self._pool.held:
            self._unsaved = {key: None for key in self._unsaved if self._pool.find(key) is not None}

    def save_one(self) -> bool:
        """Returns whether there was one. Call it only between steps."""
        if not self._unsaved:
            return False
        del self._unsaved[key := next(iter(self._unsaved))]
        if (block := self._pool.find(key)) is not None:
            self._store.write(key, self._cache.read(block).numpy().data)
        return True
