"""The DataLoader's own settings, for a whole program."""

from __future__ import annotations

from typing import Any, Self

from torch.utils.data import DataLoader, IterableDataset

from labkit.core.devices import about
from labkit.core.limits import usable_cores
from labkit.edits.settings import PERSISTENCE, PINNING, PREFETCHING, WORKERS
from labkit.edits.splicing import Edit
from labkit.edits.statements import CannotEdit
from labkit.tuning.remedies.base import ProgramRemedy, Traits
from labkit.tuning.survey import Survey
from labkit.units import plural

MOST_WORKERS = 8


class _LoaderRemedy(ProgramRemedy):
    cures: tuple[str, ...] = ("slow data loading", "restarting workers", "slow collation", "reading files")

    def change(self, loader: DataLoader[Any]) -> list[Edit]:
        raise NotImplementedError

    def obstacle(self) -> str:
        return "" if self.program.loaders else "no DataLoader is read"

    def edits(self) -> list[Edit]:
        """For each loader that can take it. If none can, the first one's reason is given."""
        edits, errors = [], []
        for loader in self.program.loaders:
            try:
                edits += self.change(loader)
            except CannotEdit as error:
                errors.append(error)
        if not edits:
            raise errors[0] if errors else CannotEdit("already in use")
        return edits

    def traits(self) -> Traits:
        tasks, run = self.program.diagnosis.tasks, self.program.diagnosis
        collating = tasks.get("collation", 0) / (run.seconds or 1) * (run.step_seconds or 0)
        return super().traits()._replace(saves_at_most=self.program.seconds_in("data") + collating)


class Workers(_LoaderRemedy):
    name = "workers"
    claims = frozenset({"workers"})
    may_change_random_numbers = True

    def __init__(self, step: Survey, count: int = 0) -> None:
        super().__init__(step)
        self.count, self.name = count, plural(count, "worker") if count else "no workers"

    @classmethod
    def offers(cls, step: Survey) -> list[Self]:
        """More than the cores can pay too, if reading waits for a disk or a server."""
        if step.program is None:
            return []
        now = max((loader.num_workers for loader in step.program.loaders), default=0)
        counts = {0, 2, 4, min(usable_cores(), MOST_WORKERS)} if step.program.loaders else {2}
        return [cls(step, count) for count in sorted(counts) if count > now or count == 0 < now]

    def change(self, loader: DataLoader[Any]) -> list[Edit]:
        if isinstance(loader.dataset, IterableDataset):
            raise CannotEdit("the data set is iterable, so the number of workers decides what it yields")
        if self.program.loaders[loader]:
            raise CannotEdit(
                "the data set changes as it is read, and each worker would change only its own copy"
            )
        if loader.num_workers == self.count:
            return []
        edits = [self.program.with_setting(loader, WORKERS, self.count)]
        if not self.count and loader.persistent_workers:
            edits.append(self.program.with_setting(loader, PERSISTENCE, False))
        if not self.count and self.program.mentions(f"{PREFETCHING.keyword}|{PREFETCHING.in_a_trainer}"):
            edits.append(self.program.with_setting(loader, PREFETCHING, None))
        return edits

    def traits(self) -> Traits:
        # Without workers there is nothing to keep alive. With more than two, it takes a gain from two first.
        claims = self.claims if self.count else self.claims | {"persistence"}
        has_fewer = any(loader.num_workers for loader in self.program.loaders)
        return super().traits()._replace(claims=claims, is_a_step_further=self.count > 2 and not has_fewer)


class PersistentWorkers(_LoaderRemedy):
    """An epoch then draws no seed for its workers, so later random numbers are others."""

    name = "persistent workers"
    claims = frozenset({"persistence"})
    may_change_random_numbers = True

    @property
    def _has_workers(self) -> bool:
        return any(loader.num_workers for loader in self.program.loaders)

    def change(self, loader: DataLoader[Any]) -> list[Edit]:
        if self.program.loaders[loader]:
            raise CannotEdit(
                "the data set changes as the program runs, and workers that stay would not see that"
            )
        if loader.persistent_workers or (self._has_workers and not loader.num_workers):
            return []
        return [self.program.with_setting(loader, PERSISTENCE)]

    def obstacle(self) -> str:
        if self.program.loaders and self.program.loader_starts <= len(self.program.loaders):
            return "no second epoch begins within the steps that were run"
        return super().obstacle()

    def traits(self) -> Traits:
        return super().traits()._replace(needs="" if self._has_workers else "workers")


class PinnedMemory(_LoaderRemedy):
    name = "pinned memory"
    cures = ("copies to or from the GPU",)

    def obstacle(self) -> str:
        return super().obstacle() if about(self.step.device).replays_graphs else "needs a CUDA device"

    def change(self, loader: DataLoader[Any]) -> list[Edit]:
        return [] if loader.pin_memory else [self.program.with_setting(loader, PINNING)]

    def traits(self) -> Traits:
        return ProgramRemedy.traits(self)
