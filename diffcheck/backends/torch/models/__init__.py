"""Judges a torch model layer by layer."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from diffcheck.checking.example.call import Arguments
from diffcheck.models.hooks import ModelHooks
from diffcheck.models.report import AuditReport, ModelReport


class TorchModels(ModelHooks):
    def is_model(self, value: Any) -> bool:
        return isinstance(value, torch.nn.Module)

    def compare(self, model: Any, like: Any, arguments: Arguments, ignore: Any, seed: int) -> ModelReport:
        from .comparison import compare

        return compare(model, like, arguments, ignore, seed)

    def auditing(self, report: AuditReport) -> AbstractContextManager[None]:
        from diffcheck.backends.torch.auditing.watcher import auditing

        return auditing(report)
