"""Every setting. A flag wins over its `TIERSERVE_*` variable, which wins over the TOML file."""

import os
import re
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, AliasChoices, BeforeValidator, ByteSize, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from configs.folders import cache_folder

Tier = Literal["gpu-int8", "gpu-fp16", "cpu-fp32", "cpu-bf16", "cpu-int8", "cpu-int4"]
TIERS: tuple[Tier, ...] = get_args(Tier)
Route = Annotated[str, Field(pattern=r"^/[\w./:-]+$")]
_OWN_VARIABLE = re.compile(r"TIERSERVE_(?!.*(SERVICE_|_PORT|PORT_))")  # the others are from Kubernetes
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class SettingsError(Exception):
    """A setting is wrong. The message names it."""


def _default_model() -> str:
    mounted = (folder for folder in ("/repository", "/opt/ml/model") if os.path.isdir(folder) and os.listdir(folder))
    named = os.environ.get("HF_MODEL_ID") or os.environ.get("AIP_STORAGE_URI")
    return os.environ.get("HF_MODEL_DIR") or next(mounted, "") or named or DEFAULT_MODEL


def _split(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _with_unit(size: ByteSize) -> ByteSize:
    if 0 < size < 1 << 20:
        raise ValueError("it needs a unit, as in 2GiB")
    return size


MemorySize = Annotated[ByteSize, AfterValidator(_with_unit)]


def _also(name: str, *variables: str) -> AliasChoices:
    return AliasChoices(f"tierserve_{name}", *variables)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="TIERSERVE_", env_ignore_empty=True, validate_by_name=True, hide_input_in_errors=True, frozen=True
    )

    model: str = Field(default_factory=_default_model, description="Hub id or folder")
    revision: str | None = Field(
        None,
        validation_alias=_also("revision", "hf_revision", "hf_model_revision"),
        description="Branch, tag or commit",
    )
    subfolder: str = Field("", description="Folder within the model that holds the checkpoint")
    base_model: str | None = Field(None, description="The base of an adapter, where it is not the one that it names")
    adapters: Annotated[list[str], NoDecode, BeforeValidator(_split)] = Field(
        [], description="LoRA adapters that requests may choose, as NAME=FOLDER_OR_HUB_ID, separated by commas"
    )
    token: SecretStr | None = Field(
        None, validation_alias=_also("token", "hf_hub_token"), description="Hub token; the default is your login"
    )
    offline: bool = Field(False, description="Use only files that are already downloaded")
    trust_remote_code: bool = Field(
        False,
        validation_alias=_also("trust_remote_code", "hf_trust_remote_code", "hf_model_trust_remote_code"),
        description="Run Python code that ships with the model",
    )
    allow_pickle: bool = Field(False, description="Load pytorch_model.bin weights")

    tier: Annotated[list[Tier], NoDecode, BeforeValidator(_split)] = Field(
        list(TIERS[:3]), min_length=1, description=f"One tier, or several to try in order: {', '.join(TIERS)}"
    )
    memory: MemorySize | None = Field(
        None, validation_alias=_also("memory", "cpu_max_mem"), description="RAM budget, such as 1.5GiB"
    )
    gpu_memory: MemorySize | None = Field(
        None, validation_alias=_also("gpu_memory", "gpu_max_mem"), description="Budget for each GPU"
    )
    offload_folder: Path = Field(
        default_factory=cache_folder,
        validation_alias=_also("offload_folder", "offload_folder"),
        description="Where repacked and offloaded weights are kept",
    )
    offload_size: ByteSize = Field(ByteSize(128 << 30), description="Most disk space for repacked weights")
    threads: int | None = Field(None, ge=1, description="CPU threads; the default is the cores we may use")
    max_context: int | None = Field(None, ge=2, description="Most tokens in a prompt and its reply together")
    max_batch: int = Field(64, ge=1, le=1024, description="Most sequences in one step")
    max_queue: int = Field(1024, ge=1, description="Most sequences accepted at once")
    prefix_cache: ByteSize | None = Field(None, description="Most memory for cached prompts; 0 for none")
    prefix_cache_disk: ByteSize = Field(
        ByteSize(0), description="Disk space for keeping cached prompts across restarts"
    )
    speculate: str = Field("auto", description="Source of drafts: auto, off, ngram, self, or a smaller model")

    host: str = Field("127.0.0.1", description="Address to listen on")
    port: int = Field(
        8080,
        ge=0,
        le=65535,
        validation_alias=_also("port", "aip_http_port", "sagemaker_bind_to_port"),
        description="Port to listen on",
    )
    allowed_hosts: Annotated[list[str], NoDecode, BeforeValidator(_split)] = Field(
        [], description="Names that the Host header may have besides localhost and addresses, separated by commas"
    )
    api_key: Annotated[list[Annotated[SecretStr, Field(min_length=1)]], NoDecode, BeforeValidator(_split)] = Field(
        [], description="Key that clients must send, or several separated by commas"
    )
    max_body: ByteSize = Field(ByteSize(4 << 20), description="Largest request body")
    pure_tgi: bool = Field(False, description="Make POST / follow TGI instead of the handler contract")
    drain_seconds: int = Field(25, ge=0, description="How long accepted requests may go on after SIGTERM")
    stall_seconds: int = Field(
        60, ge=1, le=86400, description="How long a client may stop sending its body, or stop reading"
    )
    public_metrics: bool = Field(False, description="Let /metrics be read without an API key")
    log_format: Literal["text", "json"] = Field("text", description="text, or json for an object on each line")
    health_route: Route | None = Field(
        None, validation_alias=_also("health_route", "aip_health_route"), description="Another path for /health"
    )
    predict_route: Route | None = Field(
        None, validation_alias=_also("predict_route", "aip_predict_route"), description="Another path for /invocations"
    )


def load_settings(config: Path | None = None, **flags: Any) -> Settings:
    # Kubernetes sets this variable in every pod that can see a Service named tierserve.
    if os.environ.get("TIERSERVE_PORT", "").startswith("tcp://"):
        del os.environ["TIERSERVE_PORT"]
    config = config or (Path(named) if (named := os.environ.get("TIERSERVE_CONFIG")) else None)
    try:
        from_file = tomllib.loads(config.read_text("utf-8-sig")) if config else {}
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot read {config}: {error}") from error
    from_environment = {key.removeprefix("tierserve_"): value for key, value in EnvSettingsSource(Settings)().items()}
    _refuse_misspellings(from_file)
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return Settings(**from_file | from_environment | given)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        raise SettingsError(f"Setting {str(first['loc'][0]).removeprefix('tierserve_')}: {reason}") from error


def _refuse_misspellings(from_file: dict[str, Any]) -> None:
    known = [*Settings.model_fields, "config"]
    for name in from_file.keys() - Settings.model_fields.keys():
        hint = "".join(f": did you mean {meant}?" for meant in get_close_matches(name, Settings.model_fields, 1))
        raise SettingsError(f"There is no setting {name}{hint}")
    for variable in filter(_OWN_VARIABLE.match, os.environ):
        name = variable.removeprefix("TIERSERVE_").lower()
        for meant in get_close_matches(name, known, 1, 0.75) if name not in known else ():
            raise SettingsError(f"There is no variable {variable}: did you mean TIERSERVE_{meant.upper()}?")
