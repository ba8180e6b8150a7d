"""What a running pytest test shares with the checks inside it. The plugin imports this alone, so it stays light."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from diffcheck.findings.finding import Finding


@dataclass
class Scope:
    folder: Path  # of this test's fixtures
    findings: list["Finding"] = field(default_factory=list)


active: list[Scope] = []
stderr: int | None = None  # the descriptor that the user still sees while pytest captures 2
