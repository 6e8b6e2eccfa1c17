"""The `tierserve` command."""

import inspect
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from configs.settings import Settings, SettingsError, load_settings
from loaders.errors import LoadError

app = typer.Typer(
    help="Serves a Hugging Face causal language model, whether or not it fits in memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _command(run: Callable[..., None]) -> Callable[..., None]:
    """Registers `run(settings, **own_options)`, with a flag for every setting."""

    def command(config: Path | None, **given: Any) -> None:
        flags = {name: given.pop(name) for name in Settings.model_fields}
        try:
            run(load_settings(config, **flags), **given)
        except (SettingsError, LoadError) as error:
            print(f"tierserve: {error}", file=sys.stderr)
            raise typer.Exit(1) from error

    def parameter(name: str, kind: Any, declaration: Any) -> inspect.Parameter:
        annotation = Annotated[kind | None, declaration]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    parameters = [parameter("config", Path, typer.Option(help="TOML file of settings"))]
    for name, field in Settings.model_fields.items():
        declare = typer.Argument if name == "model" else typer.Option
        shown = str(field.default) if type(field.default) in (int, str) and field.default else False
        kind = bool if field.annotation is bool else str
        parameters.append(parameter(name, kind, declare(help=field.description, show_default=shown)))
    own = [p.replace(kind=p.KEYWORD_ONLY) for p in list(inspect.signature(run).parameters.values())[1:]]
    command.__signature__ = inspect.Signature([*own, *parameters])  # type: ignore[attr-defined]
    command.__annotations__ = {p.name: p.annotation for p in (*own, *parameters)}
    app.command(run.__name__, help=run.__doc__)(command)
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


def main() -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would compete with the kernels'
    output = logging.StreamHandler()
    output.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log = logging.getLogger("tierserve")
    log.addHandler(output)
    log.setLevel(logging.INFO)
    app()
