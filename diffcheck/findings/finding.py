"""A failure, with all that it takes to understand and reproduce it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from diffcheck.core.case import Case
from diffcheck.core.slot import Slot
from diffcheck.core.verdict import PROPERTIES, Kind, Mismatch
from diffcheck.native.precision import Precision
from diffcheck.ops.declaration import Op
from diffcheck.optim.declaration import Optimizer
from diffcheck.optim.trajectory import COURSE
from diffcheck.running.registry import find_backend
from diffcheck.running.subject import Subject

from . import fixture, store
from .excuses import explanation
from .picture import Picture
from .repro import repro_script
from .wording import describe_array, describe_case, describe_mismatch, number, title


@dataclass(frozen=True, eq=False, repr=False)
class Finding:
    """Public: `op`, `case`, `severity`, `diagnosis`, `layer`, `line`, `repro()`, `save()` and `str()`."""

    declared: Op | Optimizer
    subject: Subject
    case: Case
    mismatches: tuple[Mismatch, ...]  # the first is the one that was shrunk
    precision: Precision
    excuse: str | None = None  # for a warning: a known deviation's name, or another of `excuses`
    peers: Mapping[str, float] = field(default_factory=dict)
    diagnosis: tuple[str, ...] = ()
    picture: Picture | None = None  # of the case as it was first found
    require: tuple[str, ...] = ()
    layer: str | None = field(default=None, kw_only=True)  # in a model: the module's dotted name
    line: int | None = field(default=None, kw_only=True)  # in an audit: that of the user's code

    @property
    def op(self) -> str:
        return self.case.op

    @property
    def severity(self) -> Literal["error", "warning"]:
        return "error" if self.excuse is None else "warning"

    @property
    def headline(self) -> str:
        subject, case = self.subject, self.case
        who = f"{subject.callee.origin} as {case.op}" if subject.callee.origin not in (None, case.op) else case.op
        usual = ("cpu", find_backend(subject.backend).route().name)
        unusual = ", ".join(each for each in (subject.route.name, subject.device) if each not in usual)
        return f"{who} on {subject.backend}{f' ({unusual})' if unusual else ''}, {case.dtype}: {self.title}"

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
        tangents = self.case.tangents if self.subject.route.has_tangents else {}
        lines = describe_case(self.case, self._shown_options())
        return lines + [f"{Slot.input(name).tangent} = {describe_array(each)}" for name, each in tangents.items()]

    @property
    def _peer_values(self) -> dict[str, str]:
        # Beside a user's function, the framework's name alone would be ambiguous.
        own = {} if find_backend(self.subject.backend).native_on else {self.subject.backend: "'s own"}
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
        if self.peers:
            lines.append("beside it: " + ", ".join(map(" ".join, self._peer_values.items())))
        lines += [f"also {other}" for other in others] + [f"- {note}" for note in self.diagnosis]
        lines += [self.excuse_text] if self.excuse is not None else []
        return "\n  ".join([self.headline, *lines])

    def _shown_options(self) -> dict[str, Any]:
        if isinstance(self.declared, Op):
            return self.subject.callee.taken(self.case.options)
        defaults = self.declared.defaults
        return {k: v for k, v in self.case.options.items() if k in COURSE or k == "lr" or v != defaults[k]}

    def repro(self) -> str:
        """A script that needs no diffcheck, prints got and expected, and exits non-zero while the fault exists."""
        return repro_script(self, None)

    @property
    def _fixture(self) -> fixture.Fixture:
        subject, callee = self.subject, self.subject.callee
        how = (subject.device, callee.origin, self.precision.names, tuple(sorted(callee.in_place)), subject.route.name)
        is_of_a_property = (
            self.case.focus or self.case.pattern.calling in PROPERTIES or self.mismatches[0].kind is Kind.SHARED
        )
        require = self.require if is_of_a_property else ()
        return fixture.Fixture(self.case, subject.backend, *how, callee.backward is not None, require=require)

    def fixture_contents(self) -> dict[str, bytes]:
        backend = find_backend(self.subject.backend)
        about = {"finding": self.headline, "failure": describe_mismatch(self.mismatches[0])}
        return fixture.encode(self._fixture, about | {"seen with": f"{backend.name} {backend.version}"})

    def files(self, folder: Path | None = None) -> store.Files:
        return store.Files(self._fixture.name, self.fixture_contents() | {".py": repro_script(self, folder).encode()})

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the fixture and, beside it, the repro. Returns the fixture's path."""
        return store.save(Path(folder), self.files(Path(folder)))
