"""torch's global switches, set as a check needs them whatever its caller has set."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch


def _switch(undo: ExitStack, owner: Any, name: str, value: bool) -> None:
    with suppress(RuntimeError):  # an old switch can't be read once the new ones have been set against it
        undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def with_autograd() -> Iterator[None]:
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(), torch.enable_grad():
        yield


@contextmanager
def plain_modes() -> Iterator[None]:
    """Autograd on, and no autocast. A function that wants either otherwise can switch it inside itself."""
    with with_autograd(), ExitStack() as modes:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            modes.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def without_mkldnn() -> Iterator[None]:
    """Given float32, an LSTM would pick that library's kernel, which has no float64 version."""
    with ExitStack() as undo:
        _switch(undo, torch.backends.mkldnn, "enabled", False)
        yield


@contextmanager
def without_fast_paths() -> Iterator[None]:
    """Where no gradient is asked for, torch's transformer layers would run as one op, on nested tensors."""
    with ExitStack() as undo:
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield


@contextmanager
def gpu_precision(device: str, *, tf32: bool) -> Iterator[None]:
    """TF32 as stated, and half types summed in float32. Afterwards the switches are as they were."""
    backends: Any = torch.backends
    with ExitStack() as undo:
        if device == "cuda":
            matmul, cudnn = backends.cuda.matmul, backends.cudnn
            for owner in (matmul, cudnn.conv, cudnn.rnn, backends.mkldnn.matmul):
                undo.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
            with suppress(RuntimeError):
                undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            # The old switches set the new ones too, and torch refuses to run where the two disagree.
            _switch(undo, matmul, "allow_tf32", tf32)
            torch.set_float32_matmul_precision("high" if tf32 else "highest")
            _switch(undo, cudnn, "allow_tf32", tf32)
            for owner in () if tf32 else (matmul, cudnn.conv, cudnn.rnn):  # "none" would follow torch.backends
                owner.fp32_precision = "ieee"
            for name in ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction"):
                _switch(undo, matmul, name, False)
        yield


def survives_a_fork() -> bool:
    """Where it sees an accelerator, autograd starts threads, and then refuses to run in a forked child."""
    return not torch.accelerator.is_available()
