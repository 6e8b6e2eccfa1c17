"""The `tierserve` command."""

import inspect
import logging
import os
import sys
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import BaseModel, ValidationError
from typer.core import TyperCommand

from configs.settings import Settings, SettingsError, load_settings
from loaders.errors import LoadError
from server import VERSION

app = typer.Typer(
    help="Serves a Hugging Face causal language model, whether or not it fits in memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tierserve {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", help="Print the version", callback=_show_version)] = False,
) -> None:
    pass


_FILE_OPTIONS = ("--input", "--data", "--held-out")
_SOURCE_SETTINGS = ("model", "revision", "subfolder", "token", "offline", "trust_remote_code", "allow_pickle")
_MACHINE_SETTINGS = ("memory", "gpu_memory", "threads")
_ENGINE_SETTINGS = (
    *("base_model", "adapters", "tier", "offload_folder", "offload_size", "max_context", "max_batch"),
    *("prefix_cache", "prefix_cache_disk", "speculate"),
)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Lets one flag take all the files that a shell makes of a pattern. A model is never a file."""
        spread: list[str] = []
        for word in args:
            if len(spread) > 1 and spread[-2] in _FILE_OPTIONS and not word.startswith("-"):
                is_data = os.path.isfile(word) or "*" in word or word.endswith((".jsonl", ".npy", ".pt"))
                spread += [spread[-2]] * is_data
            spread.append(word)
        return super().parse_args(ctx, spread)


def _parameter(name: str, kind: Any, declaration: Any, *, required: bool = False) -> inspect.Parameter:
    default = inspect.Parameter.empty if required else None
    annotation = Annotated[kind | None, declaration]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _flags(model: type[BaseModel], names: Collection[str]) -> Iterator[inspect.Parameter]:
    """They pass text on, for the pydantic model to check."""
    for name, field in ((name, field) for name, field in model.model_fields.items() if name in names):
        declare = typer.Argument if name == "model" else typer.Option
        shown = str(field.default) if type(field.default) in (int, float, str) and field.default else False
        kind: Any = bool if field.annotation in (bool, bool | None) else str
        kind = list[str] if f"--{name.replace('_', '-')}" in _FILE_OPTIONS else kind
        declaration = declare(help=field.description, show_default=shown)
        yield _parameter(name, kind, declaration, required=field.is_required())


def _command(
    run: Callable[..., None],
    names: Collection[str] = tuple(Settings.model_fields),
    options: type[BaseModel] | None = None,
) -> Callable[..., None]:
    """Registers `run(settings, **own)`, with a flag for each named setting, and for each field of `options`."""

    def command(config: Path | None, **given: Any) -> None:
        flags = {name: given.pop(name) for name in names}
        try:
            run(load_settings(config, **flags), **given)
        except (SettingsError, LoadError) as error:
            print(f"tierserve: {error}", file=sys.stderr)
            raise typer.Exit(1) from error

    own = [p.replace(kind=p.KEYWORD_ONLY) for p in list(inspect.signature(run).parameters.values())[1:]]
    parameters = [
        *(_flags(options, options.model_fields) if options else own),
        _parameter("config", Path, typer.Option(help="TOML file of settings")),
        *_flags(Settings, names),
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {p.name: p.annotation for p in parameters}
    app.command(run.__name__, cls=_Command, help=run.__doc__)(command)
    return run


@_command
def serve(settings: Settings) -> None:
    """Serve a model over HTTP."""
    from server.process import run_server

    run_server(settings)


@_command
def plan(settings: Settings, json: Annotated[bool, typer.Option("--json", help="Print JSON")] = False) -> None:
    """Show what would go where, and why each tier is taken or passed over. Loads no weights."""
    from server.plan_view import show_plan

    show_plan(settings, as_json=json)


@partial(_command, names=(*_SOURCE_SETTINGS, *_MACHINE_SETTINGS, *_ENGINE_SETTINGS))
def batch(
    settings: Settings,
    input: Annotated[
        list[str], typer.Option(help="Handler payloads, OpenAI batch lines or token shards: files, folders, patterns")
    ],
    output: Annotated[Path, typer.Option(help="JSON Lines file for the answers, one for each row")],
    parameters: Annotated[str, typer.Option(help="The handler's, as JSON, for rows that leave them out")] = "{}",
) -> None:
    """Answer every row of the input. The same command resumes a job that was stopped."""
    from server.batch import run_batch

    run_batch(settings, input, output, parameters)


def _add_tune() -> None:
    from training.options import TuneOptions

    @partial(_command, names=(*_SOURCE_SETTINGS, *_MACHINE_SETTINGS), options=TuneOptions)
    def tune(settings: Settings, **given: Any) -> None:
        """Fine-tune a model within the memory budget, a few layers at a time. The same command resumes."""
        try:
            options = TuneOptions(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            raise SettingsError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg']}") from error
        from training.job import tune

        tune(settings, options)


def main() -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would compete with the kernels'
    output = logging.StreamHandler()
    output.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log = logging.getLogger("tierserve")
    log.addHandler(output)
    log.setLevel(logging.INFO)
    if sys.argv[1:2] != ["serve"]:  # a server's start does not pay for reading tune's options
        _add_tune()
    app()
