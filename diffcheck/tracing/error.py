"""The error that names an origin."""

from pathlib import Path

from .blame import Trail
from .names import FROM_OUTSIDE
from .record import Record


class NonFiniteError(FloatingPointError):
    """A NaN or Inf has done harm. `origin` is where it was born, `reached` where it was caught."""

    def __init__(
        self, message: str, origin: Record | None = None, reached: Record | None = None, repro: Path | None = None
    ) -> None:
        super().__init__(message)
        self.origin, self.reached, self.repro = origin, reached, repro


def _what(record: Record) -> str:
    return " and ".join(name for name, count in (("NaN", record.nan), ("Inf", record.inf)) if count)


def explain(trail: Trail) -> list[str]:
    record = trail.origin.record
    if record.op == FROM_OUTSIDE:
        head = f"{_what(record)} made by no op that the tracer saw, and first met as {record.place()}"
        lines = [head, f"  tensor: {record.contents()}"]
    else:
        lines = [f"{_what(record)} born in {record.place()}", f"  result: {record.contents()}"]
    lines += [f"  input {number}: {each.contents()}" for number, each in enumerate(record.inputs)]
    lines += [f"  the backward rule was at {record.rule}"] if record.rule else []
    if cause := trail.origin.cause:
        lines.append(f"  the -Inf in its input is a mask: {cause.record.place()}")
    for what, op, site in trail.turns:
        lines.append(f"  {what} {op}, {site.role}" + (f", from {site.file} line {site.line}" if site.file else ""))
    return lines + [f"  it has mixed with {_what(each.record)} born in {each.record.place()}" for each in trail.rivals]
