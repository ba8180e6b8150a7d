"""Runs once a process has died during a check: reports the case that it was running, and saves it as a fixture."""

import sys
from contextlib import suppress
from pathlib import Path

from diffcheck.errors import UsageError
from diffcheck.running.recorder import Record, last_record

from . import fixture, store
from .wording import describe_case

_REMEDY = "With isolate=True, or --isolate, such a crash is a finding, and is shrunk."


def _described(record: Record, folder: Path) -> list[str]:
    headline = f"{record.origin or record.op} on {record.backend}, {record.dtype}: crashes with the whole process"
    if (case := record.case) is None:
        return [headline, *(f"{each.label} = shape {list(each.shape)}" for each in record.arrays), "too large to save"]
    stored = fixture.Fixture(case, record.backend, record.device, record.origin, (), record.in_place, record.path)
    try:
        saved = (
            f"saved as {store.save(folder, store.Files(stored.name, fixture.encode(stored, {'finding': headline})))}"
        )
    except UsageError as error:
        saved = f"not saved: {error}"
    return [headline, *describe_case(case, case.options), saved]


def main(recorded: Path, folder: Path) -> None:
    record = last_record(recorded)
    recorded.unlink()
    if record is not None:
        lines = [*_described(record, folder), *([_REMEDY] if record.origin else [])]
        print("\ndiffcheck: the process ended during this case.", "\n  ".join(lines), sep="\n", file=sys.stderr)
    with suppress(OSError):  # it may hold the fixture
        recorded.parent.rmdir()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
