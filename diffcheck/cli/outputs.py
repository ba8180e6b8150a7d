"""The files that a command can write its results to, and the commands that start from saved ones."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.exceptions import Exit

from diffcheck.errors import UsageError

if TYPE_CHECKING:
    from diffcheck.report.records import Record
    from diffcheck.report.results import Results

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_PAGE = Path("diffcheck-report.html")
_HELP = {
    "json": "Save the results as JSON.",
    "html": "Write the report as one web page.",
    "junit": "Write JUnit XML, for CI.",
    "markdown": "Write a short summary in Markdown.",
}
_FILE = click.Path(dir_okay=False, path_type=Path)


def output_options(*names: str) -> Callable[[F], F]:
    """Those named, or all."""

    def decorate(command: F) -> F:
        for name in reversed(names or _HELP):
            command = click.option(f"--{name}", type=_FILE, help=_HELP[name])(command)
        return command

    return decorate


def write_text(path: Path, text: str) -> None:
    from diffcheck.findings.store import write_atomically

    write_atomically(path, text.encode(errors="backslashreplace"))


@dataclass(frozen=True)
class Outputs:
    json: Path | None
    html: Path | None
    junit: Path | None
    markdown: Path | None

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> "Outputs":
        """What would keep them from being written is an error now, and not after the run."""
        from diffcheck.findings.store import require_writable

        outputs = cls(*(options.pop(name, None) for name in _HELP))
        paths = [each.absolute() for each in vars(outputs).values() if each is not None]
        for path in paths:
            if paths.count(path) > 1 or not next(each for each in path.parents if each.exists()).is_dir():
                raise UsageError(f"{path} is named twice, or lies below a file. Choose another place.")
            require_writable(path)
        if outputs.html is not None:
            from diffcheck.report.page import require_libraries

            require_libraries()
        return outputs

    def require_spared(self, files: Sequence[Path]) -> None:
        """Only newer results may take the place of these saved ones."""
        for path in (self.html, self.junit, self.markdown):
            if path is not None and path.resolve() in map(Path.resolve, files):
                raise UsageError(f"{path} holds the results, and would be overwritten. Choose another name.")

    def write(self, results: "Results | None", trials: Sequence["Record"] = ()) -> None:
        from diffcheck.report.ci import junit, markdown
        from diffcheck.report.page import page
        from diffcheck.report.results import Results

        with ExitStack() as writing:  # one that fails doesn't keep the others from being written
            if (html := self.html) is not None:
                writing.callback(lambda: write_text(html, page(results, trials)))
            for path, text in ((self.markdown, markdown), (self.junit, junit), (self.json, Results.to_json)):
                if path is not None and results is not None:
                    writing.callback(write_text, path, text(results))


_files = click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))


def _load(files: Sequence[Path], outputs: Outputs) -> tuple[dict[Path, "Results"], list["Record"]]:
    from diffcheck.report.saved import load

    outputs.require_spared(files)
    return load(list(files))


@click.command()
@_files
@output_options()
def merge(files: tuple[Path, ...], **options: Any) -> None:
    """Join the results of a run that --shard split.

    FILE is what --json saved for each part. The exit status is that of the whole run.
    """
    from diffcheck.report.results import merged
    from diffcheck.report.terminal import show

    outputs = Outputs.taken_from(options)
    runs, trials = _load(files, outputs)
    if trials or not runs:
        raise UsageError("Only results of `diffcheck run` can be merged. Leave out those of `diffcheck stability`.")
    results = merged(runs)
    show(results)
    outputs.write(results)
    raise Exit(0 if results.is_clean else 1)


@click.command()
@_files
@output_options("html", "junit", "markdown")
def report(files: tuple[Path, ...], **options: Any) -> None:
    """Turn saved results into a web page.

    FILE is what --json saved. Give one run, all its shards, or one check, and any stability runs. By default the page
    is diffcheck-report.html.
    """
    from diffcheck.report.results import merged

    outputs = Outputs.taken_from(options if any(options.values()) else {"html": DEFAULT_PAGE})
    runs, trials = _load(files, outputs)
    if not runs and (outputs.junit or outputs.markdown):
        raise UsageError("--junit and --markdown need the results of a run or a check. For stability, use --html.")
    outputs.write(merged(runs) if len(runs) > 1 else next(iter(runs.values()), None), trials)
    click.echo(f"Wrote {', '.join(str(each) for each in vars(outputs).values() if each)}.")
