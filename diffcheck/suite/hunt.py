"""Spends a time budget on short checks with fresh seeds. Those that came close to their allowance get more of it."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from diffcheck.core.protocols import Budget
from diffcheck.findings.finding import Finding
from diffcheck.running.gpu_errors import context
from diffcheck.running.registry import backends, find_backend
from diffcheck.search.check import Check
from diffcheck.search.explore import Reported, Search, explore, share
from diffcheck.search.replay import own_search

from .known import Known
from .selection import Selection, Target

SLICE_SECONDS = 15  # a worker sends its results home this often
_EXAMPLES, _SIGNATURES = 60, 2  # in one round
_REACH = 0.1
_PLAN_LENGTH = 400  # by here a plan has long been crossing its triggers
_USUAL_PATH_SHARE = 4


@dataclass(eq=False)
class _Quarry:
    target: Target
    seconds: float = 0.0
    closeness: float = 0.0
    reported: Reported = field(default_factory=Reported)

    @property
    def spent(self) -> float:
        return self.seconds / share(self.target.dtype) / max(self.closeness, 1) ** 2


def _spent_on_path(quarries: Sequence[_Quarry]) -> float:
    target = quarries[0].target
    weight = _USUAL_PATH_SHARE if target.path == find_backend(target.backend).route().name else 1
    return sum(each.seconds for each in quarries) / len(quarries) / weight


class Hunt:
    """One worker's share. Time goes to the path that has had least, so that a costly one can't starve the others."""

    def __init__(self, chosen: Selection, known: Known, worker: int, workers: int) -> None:
        self._known = known
        self._chosen, self._random = chosen, random.Random(f"{chosen.seed} {worker}")
        self._deadline = time.monotonic() + (chosen.time or 0)
        targets = [each for each in chosen.targets() if chosen.is_in_shard("-".join(each))]
        random.Random(chosen.seed).shuffle(targets)
        self._by_path: dict[tuple[str, str], list[_Quarry]] = defaultdict(list)
        for target in targets[worker % workers :: workers] or targets:
            self._by_path[target.backend, target.path].append(_Quarry(target))

    def _search(self, target: Target) -> Search:
        return own_search(
            target.name,
            target.backend,
            self._chosen.device,
            path=target.path,
            strict=self._chosen.strict,
            require=self._chosen.require,
        )

    def rounds(self, on_finding: Callable[[Finding], None]) -> Iterator[Check]:
        """Those of one slice of time."""
        stop = min(time.monotonic() + SLICE_SECONDS, self._deadline)
        while (started := time.monotonic()) < stop and self._by_path:
            path = min(self._by_path, key=lambda each: _spent_on_path(self._by_path[each]))
            quarry = min(self._by_path[path], key=lambda each: each.spent)
            seed, start = self._random.getrandbits(32), self._random.choice((0, self._random.randrange(_PLAN_LENGTH)))
            budget = Budget(
                _EXAMPLES, seed, _SIGNATURES, start=start, measures=start == 0, other_sizes=1, reach=_REACH, steers=True
            )
            quarry.reported.repeats = 0
            search = self._known.sparing(self._search(quarry.target), quarry.target)
            is_worth_more = False  # also after an error of ours, which must not hold up the other checks
            try:
                with search.oracle.subject:
                    check = explore(search, quarry.target.dtype, budget, quarry.reported, on_finding)
                is_worth_more = not (check.refusal or check.is_out_of_memory or quarry.reported.has_all_findings)
            finally:
                if not is_worth_more:
                    self._by_path[path].remove(quarry)
                    self._by_path = {key: left for key, left in self._by_path.items() if left}
            quarry.seconds += time.monotonic() - started
            quarry.closeness = check.closeness
            yield check
            if context.is_lost:
                return
        for backend in backends().values():  # they would grow for as long as the hunt lasts
            backend.clear_caches()
