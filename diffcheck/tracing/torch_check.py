"""`check_numerics` on a torch tensor. It is a custom op, so that torch.compile keeps it in its graph."""

import torch

from .checks import check_array
from .torch_internals import keep_when_compiled, on_plain_tensors
from .torch_tensors import unwrapped


def _check(x: torch.Tensor, op: str, name: str | None) -> None:
    with on_plain_tensors():
        if (dense := unwrapped(x)) is not None:
            check_array(dense, op, name)


_check_op = torch.library.custom_op("diffcheck::check_numerics", _check, mutates_args=())
_check_op.register_fake(lambda x, op, name: None)
keep_when_compiled(_check_op)


def check_tensor(x: torch.Tensor, op: str, name: str | None) -> None:
    if torch.compiler.is_compiling():
        _check_op(x.detach(), op, name)
    else:
        _check(x, op, name)
