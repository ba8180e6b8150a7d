"""`diffcheck run` and `diffcheck list`."""

import json
import random
from pathlib import Path
from typing import Any

import click
from click.exceptions import Exit

from diffcheck.errors import UsageError
from diffcheck.running.registry import find_backend, path_names
from diffcheck.suite.selection import EFFORTS, import_user_module, listed, select

from .options import (
    CLEAN,
    FINDINGS,
    INTERRUPTED,
    backends_option,
    module_option,
    out_option,
    require_option,
    strict_option,
)
from .outputs import Outputs, output_options


@click.command()
@click.argument("ops", metavar="[NAME]...", nargs=-1)
@backends_option
@click.option("--paths", help=f"How to run the ops: {', '.join(path_names())}, or all.  [default: by effort]")
@click.option("--dtypes", help="Of float64, float32, bfloat16 and float16, with commas.  [default: all]")
@click.option("--device", default="cpu", show_default=True, help="cpu, cuda, or another of torch's.")
@click.option("--effort", default="default", show_default=True, help=f"How many cases to try: {', '.join(EFFORTS)}.")
@click.option("--examples", type=int, help="Cases for each op and backend.  [default: by effort]")
@click.option("--seed", type=int, help="The same seed gives the same cases.  [default: 0; with --time, a fresh one]")
@click.option("--time", metavar="DURATION", help="Keep trying new seeds for this long, such as 30m.")
@click.option("-n", "workers", default="auto", show_default=True, help="Worker processes; 0 runs in this one.")
@click.option("--tx", "remote", metavar="SPEC", multiple=True, help="A remote worker, such as ssh=HOST. Replaces -n.")
@click.option("--shard", metavar="I/N", help="Run only the Ith of N parts, from 1.")
@click.option("--baseline", metavar="FILE", help="Fail only on findings that this earlier --json file lacks.")
@out_option
@output_options()
@strict_option
@require_option
@module_option
def run(workers: str, remote: tuple[str, ...], baseline: str | None, **settings: Any) -> None:
    """Check the frameworks' own ops and optimizers.

    NAME is an op or an optimizer of `diffcheck list`. Without one, all are checked, which takes about 15 minutes on
    2 cores. A backend is a framework, such as torch.
    """
    from diffcheck.report.terminal import show
    from diffcheck.suite.runner import run_suite

    if workers != "auto" and not workers.isdecimal():
        raise UsageError(f"-n {workers} is no number of workers. Give a whole number, or auto.")
    outputs = Outputs.taken_from(settings)
    if settings["seed"] is None and settings["shard"] and settings["time"]:
        raise UsageError("The shards of a hunt must share a seed. Give --seed.")
    if settings["seed"] is None:
        settings["seed"] = 0 if settings["time"] is None else random.randrange(10**9)
    if baseline is not None:
        outputs.require_spared([Path(baseline)])
    chosen = select(**settings, runs_here=not remote)
    results = run_suite(chosen, settings | {"baseline": baseline}, workers, remote)
    results.notes += chosen.left_out(results.checks)
    show(results)
    outputs.write(results)
    raise Exit(INTERRUPTED if results.interrupted else CLEAN if results.is_clean else FINDINGS)


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--backends", help="Show these plug-ins too, such as paddle.")
@module_option
def list_ops(as_json: bool, backends: str | None, modules: tuple[str, ...]) -> None:
    """List the built-in ops and optimizers.

    Each is shown with its inputs, its options, and the backends and paths on which it runs.
    """
    from diffcheck.report.listing import listing, listing_text

    for module in modules:
        import_user_module(module)
    for name in listed(backends):
        if name != "native":  # a project's default for `run` may have it
            find_backend(name)
    click.echo(json.dumps(listing(), indent=1) if as_json else listing_text())
