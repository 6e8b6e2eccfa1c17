"""Prints `tierserve plan`."""

import gc
import importlib
import json

from rich.console import Console
from rich.table import Table

from configs.settings import Settings
from loaders.errors import CapacityError, in_units
from loaders.forecast import forecast
from server.app import create_app
from server.service import Service


def show_plan(settings: Settings, *, as_json: bool) -> None:
    # The budget counts what this process holds, so it first takes on what a server would.
    gc.disable()
    importlib.import_module("engine.engine")
    _app = create_app(Service(settings))
    report = forecast(settings)
    gc.enable()
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        console = Console(markup=False, highlight=False)
        budget = report["budget"]
        console.print(
            f"{report['model']}: {in_units(budget['total'])} ({budget['source']}), {report['threads']} threads"
        )
        tiers = Table("Tier", "Verdict", "Why")
        for tier in report["tiers"]:
            verdict = "serves" if tier["tier"] == report["tier"] else "standby" if tier["usable"] else "passed over"
            tiers.add_row(tier["tier"], verdict, tier["reason"])
        console.print(tiers)
        if "places" in report:
            places = Table("Place", "Weights")
            for place in report["places"]:
                places.add_row(place["place"], in_units(place["weight_bytes"]))
            console.print(places)
        if "parts" in report:
            parts = Table("Weights", "Resident", "Streamed")
            columns = [[part[key] for part in report["parts"]] for key in ("part", "resident_bytes", "streamed_bytes")]
            for name, *sizes in (*zip(*columns, strict=True), ("total", *map(sum, columns[1:]))):
                parts.add_row(name, *map(in_units, sizes))
            console.print(parts)
            beside = report["kv_tokens_beside_all_weights"]
            console.print(f"KV room: {report['kv_tokens']} tokens, of which {beside} displace no weights")
            rate = report["tokens_per_second"]
            estimate = f"about {rate:.1f} tokens/s" if rate else "unknown until the weights are on this disk"
            console.print(f"One-stream decode, without speculation: {estimate}")
    if not report["tier"]:
        raise CapacityError("No tier can serve")
