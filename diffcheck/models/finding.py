"""A wrong layer."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from diffcheck.core.verdict import Kind
from diffcheck.findings.finding import Finding
from diffcheck.findings.store import write_atomically
from diffcheck.findings.wording import describe_case, describe_mismatch
from diffcheck.ops.declaration import Op
from diffcheck.oracle.accuracy import EXCESS, Shortfall
from diffcheck.oracle.sampled import times_the_noise
from diffcheck.running.subject import Subject
from diffcheck.search.accuracy.resolution import percent

from .places import Result
from .report import times, title_of


class LayerRepro(Protocol):
    def script(self, headline: str, folder: Path | None) -> str:
        """With a folder, or if they are many, it reads its arrays from the file beside it."""

    def arrays(self) -> bytes:
        """That file."""


@dataclass(frozen=True, eq=False, repr=False)
class LayerFinding(Finding):
    """Its case holds the layer's real inputs. No op stands behind it, so it has a repro, but no fixture."""

    declared: Op = field(init=False)
    subject: Subject = field(init=False)
    result: Result = field(kw_only=True)
    kind_of_layer: str = field(kw_only=True)
    reproduction: LayerRepro = field(kw_only=True)

    @property
    def headline(self) -> str:
        return f"{title_of(self.layer or '')} ({self.kind_of_layer}), {self.case.dtype}: {self.title}"

    @property
    def title(self) -> str:
        mismatch = self.mismatches[0]
        if (origin := self.result.origin) is not None:
            is_own = origin.place.call == self.result.by
            return f"the model never produces {'its' if is_own else 'the'} {origin.place.seen_from(self.layer or '')}"
        return f"wrong {mismatch.slot}" if mismatch.kind is Kind.ACCURACY else super().title

    @property
    def case_lines(self) -> list[str]:
        return describe_case(self.case, self.case.options)

    @property
    def failure(self) -> str:
        """With its size in terms of sound rounding."""
        mismatch, sample = self.mismatches[0], self.result.sample
        if isinstance(mismatch, Shortfall):
            size = f"about {percent(self.result.judgement.relative)} off"
            if mismatch.focus.statistic == EXCESS:
                return f"{mismatch.slot}: {times(mismatch.got)} times the error of sound rounding ({size})"
            return f"{mismatch.slot}: a bias of {mismatch.got:.3g} roundoffs ({size}), allowed {mismatch.allowed:.2g}"
        if mismatch.kind is Kind.VALUE and sample is not None and not mismatch.detail:
            ratio = times(times_the_noise(sample, mismatch))
            return f"{describe_mismatch(mismatch)}: {ratio} times the error of sound rounding there"
        return describe_mismatch(mismatch)

    def __str__(self) -> str:
        failure = self.failure if self.result.origin is None else f"further on, {self.failure}"
        lines = [self.headline, *self.case_lines, failure, *(f"- {note}" for note in self.diagnosis)]
        return "\n  ".join(lines + ([] if self.excuse is None else [self.excuse_text]))

    def repro(self) -> str:
        """A script that runs this layer alone, and exits non-zero while the fault exists."""
        return self.reproduction.script(self.headline, None)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the repro and, beside it, the layer's real inputs and parameters. Returns the repro's path."""
        script, arrays = self.reproduction.script(self.headline, Path(folder)).encode(), self.reproduction.arrays()
        name = re.sub(r"\W+", "_", self.layer or "model")[-100:]
        path = Path(folder, f"{name}-{self.case.dtype}-{hashlib.sha256(script + arrays).hexdigest()[:10]}.py")
        write_atomically(path.with_suffix(".safetensors"), arrays)
        if not path.exists():  # the user may have filled it in
            write_atomically(path, script)
        return path
