"""Vertex AI hands a model over as a folder in Cloud Storage. The loader needs it on disk."""

import hashlib
import shutil
from pathlib import Path, PurePosixPath

from configs.settings import Settings
from loaders.errors import CheckpointError, first_line
from server.logs import log


def with_local_model(settings: Settings) -> Settings:
    if not settings.model.startswith("gs://"):
        return settings
    try:
        folder = _download(settings.model, settings.offload_folder / "buckets" / _digest(settings.model))
    except ImportError as error:
        raise CheckpointError(f"{settings.model} needs google-cloud-storage: install the vertex extra") from error
    except CheckpointError:
        raise
    except Exception as error:  # Google's libraries share no base class
        raise CheckpointError(f"Cannot download {settings.model}: {first_line(error)}") from error
    return settings.model_copy(update={"model": str(folder)})


def _download(address: str, versions: Path) -> Path:
    from google.cloud.storage import Client

    bucket, _, path = address.removeprefix("gs://").partition("/")
    prefix = f"{path.rstrip('/')}/" if path else ""
    blobs = [blob for blob in Client(project=None).list_blobs(bucket, prefix=prefix) if not blob.name.endswith("/")]
    if not blobs:
        raise CheckpointError(f"{address} holds no files")
    folder = versions / _digest(repr([(blob.name, blob.generation) for blob in blobs]))
    if not folder.is_dir():
        shutil.rmtree(versions, ignore_errors=True)  # an older version, or a download that was cut short
        for blob in blobs:
            name = PurePosixPath(blob.name.removeprefix(prefix))
            if name.is_absolute() or ".." in name.parts:
                raise CheckpointError(f"{address} holds {name}, which is outside its folder")
            log.info("Downloading %s", name)
            (target := versions / "unfinished" / name).parent.mkdir(parents=True, exist_ok=True)
            blob.download_to_filename(target)
        (versions / "unfinished").rename(folder)
    return folder


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
