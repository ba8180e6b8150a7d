from types import SimpleNamespace

from diffcheck.core.case import Case
from diffcheck.optim.declaration import Optimizer
from diffcheck.running import registry
from diffcheck.running.registry import own_subject

__all__ = ["own_step_subject", "own_subject"]


def own_step_subject(optimizer: Optimizer, backend: str, device: str = "cpu") -> SimpleNamespace:
    """Those scripts look results up by their labels."""
    subject = registry.own_step_subject(optimizer, backend, device)

    def run(case: Case) -> SimpleNamespace:
        assert subject is not None
        return SimpleNamespace(results={str(slot): each for slot, each in subject.run(case).results.items()})

    return SimpleNamespace(run=run)
