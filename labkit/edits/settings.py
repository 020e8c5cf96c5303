"""The settings that `diagnose` advises and `tune` applies, and how each is spelt."""

from __future__ import annotations

from typing import NamedTuple


class Setting(NamedTuple):
    keyword: str
    owner: str  # what takes it
    in_a_trainer: str  # the argument of transformers' TrainingArguments that stands for it
    trainers_true: str = "True"
    position: int | None = None  # if it can be passed without its name

    def spelt(self, value: object = True, is_in_a_trainer: bool = False) -> tuple[str, str]:
        """The keyword, and its value as source."""
        if is_in_a_trainer:
            return self.in_a_trainer, self.trainers_true if value is True else repr(value)
        return self.keyword, repr(value)

    def in_words(self, is_in_a_trainer: bool = False) -> str:
        """As in "`fused=True` to the optimizer"."""
        owner = "TrainingArguments" if is_in_a_trainer else self.owner
        return f"`{'='.join(self.spelt(True, is_in_a_trainer))}` to {owner}"


FUSED = Setting("fused", "the optimizer", "optim", '"adamw_torch_fused"')
WORKERS = Setting("num_workers", "the DataLoader", "dataloader_num_workers", position=5)
PERSISTENCE = Setting("persistent_workers", "the DataLoader", "dataloader_persistent_workers")
PREFETCHING = Setting("prefetch_factor", "the DataLoader", "dataloader_prefetch_factor")
PINNING = Setting("pin_memory", "the DataLoader", "dataloader_pin_memory", position=7)


def thread_count(count: int) -> str:
    return f"torch.set_num_threads({count})"


def in_a_trainers_terms(advice: str) -> str:
    for setting in (FUSED, WORKERS, PERSISTENCE, PINNING):
        advice = advice.replace(setting.in_words(), setting.in_words(is_in_a_trainer=True))
        advice = advice.replace(f"`{setting.keyword}", f"`{setting.in_a_trainer}")
    return advice
