"""A failure, with all that it takes to understand and reproduce it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from diffcheck.case import Case
from diffcheck.frameworks.backends import version
from diffcheck.frameworks.subject import Subject
from diffcheck.native.precision import Precision
from diffcheck.ops.declaration import Op
from diffcheck.oracle.verdict import Mismatch

from . import fixture, store
from .known_deviations import DEVIATIONS
from .repro import repro_script
from .wording import describe_case, describe_mismatch, number, title

SHARED = "shared with the framework"


@dataclass(frozen=True, eq=False, repr=False)
class Finding:
    """Public: `case`, `diagnosis`, `repro()`, `save()` and `str()`."""

    op: Op
    subject: Subject
    case: Case
    mismatches: tuple[Mismatch, ...]  # the first is the one that was shrunk
    precision: Precision
    excuse: str | None = None  # a known deviation's name, or SHARED
    peers: Mapping[str, float] = field(default_factory=dict)
    diagnosis: tuple[str, ...] = ()

    @property
    def headline(self) -> str:
        subject, case = self.subject, self.case
        who = f"{subject.callee.origin} as {case.op}" if subject.callee.origin not in (None, case.op) else case.op
        device = "" if subject.device == "cpu" else f" ({subject.device})"
        return f"{who} on {subject.backend}{device}, {case.dtype}: {self.title}"

    @property
    def title(self) -> str:
        return title(self.mismatches[0])

    @property
    def excuse_text(self) -> str:
        known = next((each for each in DEVIATIONS if each.name == self.excuse), None)
        return SHARED if known is None else f"known deviation {known.name}, seen with {known.seen}. {known.cause}"

    def __repr__(self) -> str:
        return f"<Finding {self.headline}>"

    def __str__(self) -> str:
        first, *others = map(describe_mismatch, self.mismatches)
        lines = [*describe_case(self.case, self.subject.callee.taken(self.case.options)), first]
        if self.peers:
            # Beside a user's function, the framework's name alone would be ambiguous.
            own = {self.subject.backend: "'s own"} if self.subject.backend in self.op.bindings else {}
            values = (f"{name}{own.get(name, '')} {number(value)}" for name, value in self.peers.items())
            lines.append("beside it: " + ", ".join(values))
        lines += [f"also {other}" for other in others] + [f"- {note}" for note in self.diagnosis]
        lines += [self.excuse_text] if self.excuse is not None else []
        return "\n  ".join([self.headline, *lines])

    def repro(self) -> str:
        """A script that needs no diffcheck, prints got and expected, and exits non-zero while the fault exists."""
        return repro_script(self.op, self.subject, self.case, self.mismatches[0], self.headline)

    def files(self) -> store.Files:
        subject = self.subject
        saved = fixture.Fixture(
            self.case,
            subject.backend,
            subject.device,
            subject.callee.origin,
            self.precision.names,
            tuple(sorted(subject.callee.in_place)),
        )
        about = {"finding": self.headline, "failure": describe_mismatch(self.mismatches[0])}
        contents = fixture.encode(saved, about | {"seen with": f"{subject.backend} {version(subject.backend)}"})
        return store.Files(saved.name, contents | {".py": self.repro().encode()})

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the fixture and, beside it, the repro. Returns the fixture's path."""
        return store.save(Path(folder), self.files())
