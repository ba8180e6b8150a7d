"""Reads the results that `--json` saved, and checks them against their format."""

import json
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import msgspec
from msgspec import Meta

from diffcheck.errors import UsageError
from diffcheck.stability.trial import storable

from . import results, stability
from .records import Record
from .results import Results

MAX_BYTES = 256 * 2**20

_Count = Annotated[int, Meta(ge=0, le=2**62)]
_Positive = Annotated[float, Meta(gt=0)]
_Shard = Annotated[int, Meta(ge=1, le=9999)]


class _Target(TypedDict):
    name: str
    backend: str
    path: str
    dtype: str


class _Accuracy(TypedDict):
    result: str
    excess: float | None
    bias: float | None
    resolution: _Positive | None


class _Check(_Target):
    device: str
    cases: _Count
    counts: dict[str, _Count]
    triggers: dict[str, _Count]
    unjudged_triggers: dict[str, _Count]
    missed_triggers: list[str]
    conventions: list[str]
    closeness: float
    errors: list[tuple[int, _Positive, _Positive]]
    failures: NotRequired[list[tuple[int, str]]]
    accuracy: NotRequired[list[_Accuracy]]
    symptoms: NotRequired[dict[str, _Count]]
    unsupported: str | None
    inconclusive: str | None


class _Picture(TypedDict):
    slot: str
    shape: list[_Count]
    rows: list[_Count]
    columns: list[_Count]
    ratios: list[list[float]]


class _Detail(TypedDict):
    headline: str
    case: list[str]
    failure: str
    values: dict[str, str]
    diagnosis: list[str]
    repro: str | None
    picture: _Picture | None


class _Stored(TypedDict):
    fixture: str
    arrays: NotRequired[str]


class _Fixed(_Target):
    title: str


class _Finding(_Target):
    title: str
    known: bool
    deviation: str | None
    message: str
    fixture: NotRequired[str]
    detail: NotRequired[_Detail]
    symptoms: NotRequired[Annotated[list[str], Meta(min_length=1)]]
    stored: NotRequired[_Stored]


class _Results(TypedDict):
    seed: int
    settings: dict[str, list[str] | str | int | float | bool | None]
    shard: tuple[_Shard, _Shard] | None
    checks: list[_Check]
    findings: list[_Finding]
    fixed: NotRequired[list[_Fixed]]
    problems: list[str]
    notes: list[str]
    interrupted: bool


class _Trial(TypedDict):
    optimizer: str
    backend: str
    scenario: str
    passed: bool
    cause: str | None
    step: int | None
    blame: NotRequired[str | None]
    detail: str
    losses: list[float | str]


class _Stability(TypedDict):
    settings: NotRequired[dict[str, Any]]
    hyperparameters: NotRequired[dict[str, Any]]
    results: list[_Trial]


_FORMATS: dict[str, tuple[int, Any]] = {
    results.FORMAT: (results.VERSION, _Results),
    stability.FORMAT: (stability.VERSION, _Stability),
}


def _document(path: Path) -> Record:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path}: over the limit of {MAX_BYTES // 2**20} MiB for results. Check the path.")
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path}: can't be read: {error.strerror}. Give a file that --json wrote.") from None
    try:
        document = json.loads(content)
        name = document.get("format") if isinstance(document, dict) else None
        newest, schema = _FORMATS.get(str(name), (0, None))
        if schema and document.get("version") in range(1, newest + 1):
            return {"format": name, **msgspec.convert(document, schema)}
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UsageError(f"{path}: damaged results: {error}. Run again with --json.") from None
    if schema is None:
        raise UsageError(f"{path}: not results of diffcheck. Give a file that --json wrote.")
    raise UsageError(f"{path}: format version {document.get('version')!r}, not 1 to {newest}. Upgrade diffcheck.")


def load(paths: list[Path]) -> tuple[dict[Path, Results], list[Record]]:
    """The runs' results by file, and all stability trials."""
    runs, trials = {}, []
    for path in paths:
        document = _document(path)
        if document.pop("format") == stability.FORMAT:
            settings = document.get("settings", {}) | document.get("hyperparameters", {})
            # A bare Infinity is read here, but a browser would refuse it.
            trials += storable([each | {"settings": settings} for each in document["results"]])
        elif document["shard"] and document["shard"][0] > document["shard"][1]:
            raise UsageError(f"{path}: damaged results: there is no such shard. Run again with --json.")
        else:
            runs[path] = Results(**document)
    return runs, trials
