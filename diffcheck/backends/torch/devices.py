"""Devices other than the CPU and CUDA: mps, xpu, and those that a package adds to torch."""

import torch


def why_unusable(device: str) -> str | None:
    try:
        torch.device(device)
    except RuntimeError:
        return (
            f"Unknown device {device!r}. Give cpu, cuda, or another of torch's, such as mps or xpu. If a package adds "
            "it to torch, import that first: --module NAME."
        )
    try:
        torch.ones(1).to(device).cpu()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
        return (
            f"torch can't copy a tensor to {device} and back: {cause}. Check its build and driver, or use device cpu."
        )
    return None
