"""The commands for a user's own function: `check`, `export` and `replay`."""

import shlex
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.exceptions import Exit

from diffcheck.errors import UsageError, printable
from diffcheck.running.registry import backends, path_names
from diffcheck.suite.selection import import_user_module, imported, seconds

from .options import CLEAN, FINDINGS, INTERRUPTED, WRONG_USAGE, module_option, out_option, require_option, strict_option
from .outputs import Outputs, output_options

if TYPE_CHECKING:
    from diffcheck.checking.report import Report

_seed = click.option("--seed", type=int, default=0, show_default=True, help="The same seed gives the same cases.")
_like = click.option(
    "--like",
    help="What to compare with: your reference or Spec as MODULE:NAME, a name from `diffcheck list`, or a KernelBench "
    "problem as FILE.py.",
)
_inputs = click.option(
    "--inputs", metavar="MODULE:NAME", help="Example arguments: a tuple, a dict, a list of those, or a strategy."
)
_backward = click.option("--backward", metavar="MODULE:FN", help="The backward of a NumPy or CuPy function.")
_limits = click.option("--limits", metavar="MODULE:NAME", help="A diffcheck.Limits: what your function doesn't take.")
_own_dtypes = click.option(
    "--dtypes", help="Separated by commas.  [default: the example's, or float32,bfloat16,float16]"
)
_precision = click.option(
    "--precision",
    multiple=True,
    help="Allow tf32 or fast-math. For an optimizer, also declare master-weights, stochastic-rounding or 8-bit-state. "
    "Repeatable.",
)
_examples = click.option("--examples", type=click.IntRange(1), default=200, show_default=True, help="How many cases.")
_isolate = click.option("--isolate", is_flag=True, help="Run in a child process, to catch a segfault or hang.")


def _op(like: str | None) -> Any:
    if like and like.endswith(".py"):
        return Path(like)
    return imported(like) if like and ":" in like else like


def _subject(function: str | None, like: str | None) -> Any:
    """Beside a KernelBench problem, it is the solution's file."""
    if function and like and like.endswith(".py"):
        if not function.endswith(".py"):
            raise UsageError(f"Beside the problem {like}, give the file that defines ModelNew, not {function!r}.")
        return Path(function)
    return imported(function)


def _folder_with_findings(report: "Report", out: Path) -> Path:
    """`out`, or a temporary folder if they can't be saved there."""
    try:
        for finding in report.findings:
            finding.save(out)
    except UsageError:
        return Path(tempfile.mkdtemp(prefix="diffcheck-findings-"))
    return out


@click.command("check")
@click.argument("function", metavar="MODULE:FN|FILE.py")
@_like
@_inputs
@click.option("--spec", help='In place of --like: the inputs, such as "x[..., N], w[N]".')
@click.option("--reference", metavar="MODULE:FN", help="The reference for --spec.  [default: finite differences]")
@click.option("--framework", help=f"{', '.join(backends())}, or a plug-in.  [default: the one in which it runs]")
@_backward
@_own_dtypes
@click.option("--device", help="cpu, cuda, or another of torch's.")
@click.option("--path", help=f"How an op is run: {', '.join(path_names())}.  [default: eager; in jax, jit]")
@_limits
@click.option(
    "--convention", "conventions", multiple=True, help="An optimizer's intended difference, as a finding names it."
)
@_precision
@_examples
@_seed
@click.option("--time", help="Search for about this long, such as 30s or 5m.")
@strict_option
@require_option
@_isolate
@click.option("--timeout", type=float, default=10.0, show_default=True, help="Seconds for one isolated call.")
@out_option
@output_options()
@module_option
def check_function(
    function: str,
    like: str | None,
    spec: str | None,
    reference: str | None,
    conventions: tuple[str, ...],
    out: str,
    modules: tuple[str, ...],
    **settings: Any,
) -> None:
    """Check your own kernel or optimizer against a reference.

    MODULE:FN names a function or a class, such as my_kernels:softmax for softmax in my_kernels.py.

    \b
    diffcheck check my_kernels:softmax --like softmax
    diffcheck check my:fused --like my:reference --inputs my:EXAMPLE
    diffcheck check my:FusedAdam --like adam
    diffcheck check solution.py --like problem.py
    """
    from diffcheck import Spec, check, check_optimizer
    from diffcheck.checking.factory import is_factory
    from diffcheck.checking.report import Report
    from diffcheck.optim import is_optimizer
    from diffcheck.report.results import results_of

    outputs = Outputs.taken_from(settings)
    if (like is None) == (spec is None) or (reference and not spec):
        raise UsageError(
            "Give either --like (a reference, or an op of `diffcheck list`), or --spec with an optional --reference."
        )
    for module in modules:
        import_user_module(module)
    given = {
        "subject": function,
        "like": like,
        "limits": settings["limits"],
        "backward": settings["backward"],
        "inputs": settings["inputs"],
    }
    settings |= {name: imported(settings[name]) for name in ("backward", "limits", "inputs")}
    settings["time"] = settings["time"] and seconds(settings["time"])
    if conventions and not is_optimizer(like):
        raise UsageError("--convention is for optimizers. Give --like one of those that `diffcheck list` shows.")
    steps = is_optimizer(like) or (settings["inputs"] is None and is_factory(_op(like)))
    if steps and settings.pop("path") is not None:
        raise UsageError("--path is for ops. An optimizer's factory chooses its own.")
    if steps and settings.pop("inputs") is not None:
        raise UsageError("--inputs is for ops. An optimizer's gradients are drawn.")
    is_interrupted = False
    try:
        if steps and settings.pop("backward") is None:
            report = check_optimizer(imported(function), _op(like), conventions=conventions, out=out, **settings)
        else:
            report = check(
                _subject(function, like), Spec(spec, imported(reference)) if spec else _op(like), out=out, **settings
            )
    except KeyboardInterrupt as stop:
        report = getattr(stop, "report", Report(function, problems=["the check was interrupted before it began"]))
        is_interrupted = True
    click.echo(report)
    flags = [f"--{name}={value}" for name, value in (given | {"spec": spec, "reference": reference}).items() if value]
    flags += [f"--module={module}" for module in modules] + (["--isolate"] if settings["isolate"] else [])
    folder = _folder_with_findings(report, Path(out))
    for finding in report.findings:
        click.echo(f"replay: {shlex.join(['diffcheck', 'replay', str(finding.save(folder)), *flags])}")
    if any(vars(outputs).values()):
        outputs.write(replace(results_of(report, settings["seed"], folder), interrupted=is_interrupted))
    raise Exit(INTERRUPTED if is_interrupted else CLEAN if report.ok else FINDINGS)


@click.command()
@click.argument("like", metavar="OP")
@click.option(
    "--out",
    default="diffcheck-vectors",
    show_default=True,
    type=click.Path(path_type=Path),
    help="Folder for the files.",
)
@_own_dtypes
@_limits
@_precision
@_examples
@_seed
@module_option
def export(like: str, out: Path, limits: str | None, modules: tuple[str, ...], **settings: Any) -> None:
    """Write test vectors, for a test suite without Python.

    OP is a name from `diffcheck list`, or a Spec as MODULE:NAME. Each safetensors file holds one case: its inputs,
    the right results and the allowed errors.
    """
    from diffcheck.checking.export import export_vectors

    for module in modules:
        import_user_module(module)
    click.echo(f"Wrote {len(export_vectors(_op(like), out, limits=imported(limits), **settings))} files to {out}.")


@click.command()
@click.argument("places", metavar="PATH...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--subject", metavar="MODULE:FN", help="Your function, for fixtures that were found in it.")
@_backward
@_like
@_inputs
@click.option("--spec", help="As for check.")
@click.option("--reference", metavar="MODULE:FN", help="As for check.")
@_limits
@_isolate
@strict_option
@module_option
def replay(
    places: tuple[Path, ...], modules: tuple[str, ...], strict: bool, isolate: bool, **named: str | None
) -> None:
    """Run saved failing cases again.

    PATH is a fixture, the .json file that a finding was saved as, or a folder of them. For your own function, pass
    --subject, and the --like and --inputs that it was checked with.
    """
    from diffcheck import Spec
    from diffcheck.checking.replay import replay_file
    from diffcheck.core.verdict import Status
    from diffcheck.findings import fixture
    from diffcheck.findings.store import fixture_paths

    for module in modules:
        import_user_module(module)
    function = _subject(named["subject"], named["like"])
    like = Spec(named["spec"], imported(named["reference"])) if named["spec"] else _op(named["like"])
    settings = {name: imported(named[name]) for name in ("backward", "limits", "inputs")}
    files = [file for path in places for file in fixture_paths(path)]
    if not files:
        raise UsageError(f"No fixtures (*.json) in {', '.join(map(str, places))}. Check the path.")
    status = CLEAN
    for file in files:
        try:
            stored = fixture.load(file)
            replayed = replay_file(
                stored, file, function, like=like, strict=strict, timeout=10.0 if isolate else None, **settings
            )
        except UsageError as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            status = WRONG_USAGE
            continue
        click.echo(printable(f"{file}: {replayed.status}" + (f"\n{replayed.finding}\n" if replayed.finding else "")))
        if reason := replayed.why_no_verdict(stored):
            click.echo(f"  no verdict: {printable(reason)}")
        status = max(status, FINDINGS if reason or replayed.status is Status.FAILED else CLEAN)
    raise Exit(status)
