"""A failure, with all that it takes to understand and reproduce it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from diffcheck.case import Case, tangent_slot
from diffcheck.frameworks.backends import version
from diffcheck.frameworks.paths import TANGENT_PATHS, usual_path
from diffcheck.frameworks.subject import Subject
from diffcheck.native.precision import Precision
from diffcheck.ops.declaration import Op
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.trajectory import COURSE
from diffcheck.oracle.verdict import Mismatch

from . import fixture, store
from .excuses import explanation
from .picture import Picture
from .repro import repro_script
from .step_repro import step_repro_script
from .wording import describe_array, describe_case, describe_mismatch, number, title


@dataclass(frozen=True, eq=False, repr=False)
class Finding(ABC):
    """Public: `case`, `severity`, `diagnosis`, `repro()`, `save()` and `str()`."""

    subject: Subject
    case: Case
    mismatches: tuple[Mismatch, ...]  # the first is the one that was shrunk
    precision: Precision
    excuse: str | None = None  # for a warning: a known deviation's name, or another of `excuses`
    peers: Mapping[str, float] = field(default_factory=dict)
    diagnosis: tuple[str, ...] = ()
    picture: Picture | None = None  # of the case as it was first found

    @property
    def severity(self) -> Literal["error", "warning"]:
        return "error" if self.excuse is None else "warning"

    @property
    def headline(self) -> str:
        subject, case = self.subject, self.case
        who = f"{subject.callee.origin} as {case.op}" if subject.callee.origin not in (None, case.op) else case.op
        unusual = ", ".join(
            each for each in (subject.path, subject.device) if each not in ("cpu", usual_path(subject.backend))
        )
        return f"{who} on {subject.backend}{f' ({unusual})' * bool(unusual)}, {case.dtype}: {self.title}"

    @property
    def title(self) -> str:
        return title(self.mismatches[0])

    @property
    def excuse_text(self) -> str:
        return explanation(self.excuse or "")

    def __repr__(self) -> str:
        return f"<Finding {self.headline}>"

    @property
    def case_lines(self) -> list[str]:
        tangents = self.case.tangents if self.subject.path in TANGENT_PATHS else {}
        lines = describe_case(self.case, self._shown_options())
        return lines + [f"{tangent_slot(name)} = {describe_array(each)}" for name, each in tangents.items()]

    @property
    def _peer_values(self) -> dict[str, str]:
        # Beside a user's function, the framework's name alone would be ambiguous.
        own = {self.subject.backend: "'s own"} if self.subject.backend in ("torch", "jax") else {}
        return {f"{name}{own.get(name, '')}": number(value) for name, value in self.peers.items()}

    @property
    def side_by_side(self) -> dict[str, str]:
        """The wrong value, the right one and the other backends', where the failure has values."""
        mismatch = self.mismatches[0]
        values = {"got": number(mismatch.got), "expected": number(mismatch.expected), **self._peer_values}
        return {} if mismatch.detail else values

    def __str__(self) -> str:
        first, *others = map(describe_mismatch, self.mismatches)
        lines = [*self.case_lines, first]
        lines += ["beside it: " + ", ".join(map(" ".join, self._peer_values.items()))] * bool(self.peers)
        lines += [f"also {other}" for other in others] + [f"- {note}" for note in self.diagnosis]
        lines += [self.excuse_text] if self.excuse is not None else []
        return "\n  ".join([self.headline, *lines])

    def _shown_options(self) -> dict[str, Any]:
        return self.subject.callee.taken(self.case.options)

    @abstractmethod
    def repro(self) -> str:
        """A script that needs no diffcheck, prints got and expected, and exits non-zero while the fault exists."""

    def files(self) -> store.Files:
        subject = self.subject
        saved = fixture.Fixture(
            self.case,
            subject.backend,
            subject.device,
            subject.callee.origin,
            self.precision.names,
            tuple(sorted(subject.callee.in_place)),
            subject.path,
            has_separate_backward=subject.callee.backward is not None,
        )
        about = {"finding": self.headline, "failure": describe_mismatch(self.mismatches[0])}
        contents = fixture.encode(saved, about | {"seen with": f"{subject.backend} {version(subject.backend)}"})
        return store.Files(saved.name, contents | {".py": self.repro().encode()})

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the fixture and, beside it, the repro. Returns the fixture's path."""
        return store.save(Path(folder), self.files())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OpFinding(Finding):
    op: Op

    def repro(self) -> str:
        return repro_script(self.op, self.subject, self.case, self.mismatches[0], self.headline)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StepFinding(Finding):
    optimizer: Optimizer

    def _shown_options(self) -> dict[str, Any]:
        defaults = self.optimizer.defaults
        return {k: v for k, v in self.case.options.items() if k in COURSE or k == "lr" or v != defaults[k]}

    def repro(self) -> str:
        return step_repro_script(self.optimizer, self.subject, self.case, self.mismatches[0], self.headline)
