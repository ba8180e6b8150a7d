"""`check_numerics` on a torch tensor. It is a custom op, so that torch.compile keeps it in its graph."""

import torch

from diffcheck.tracing.call import Call, Site, warn
from diffcheck.tracing.checks import check_array
from diffcheck.tracing.tracer import NOTHING_CHECKED

from .internals import keep_when_compiled, on_plain_tensors
from .tensors import unwrapped


def _check(x: torch.Tensor, op: str, name: str | None, call: Call | None = None) -> None:
    with on_plain_tensors():
        if (dense := unwrapped(x)) is not None:
            check_array(dense, op, name, call)
        elif (x.is_floating_point() or x.is_complex()) and not x.is_meta:
            warn(
                f"{NOTHING_CHECKED}: check_numerics can't read this {type(x).__name__} of {x.dtype}. Give it a plain, "
                "dense tensor of 16 bits or more, outside the capture of a CUDA graph."
            )


@torch.library.custom_op("diffcheck::check_numerics", mutates_args=())
def _check_op(x: torch.Tensor, op: str, name: str | None) -> None:
    _check(x, op, name, Call(op, Site("forward")))  # the calling line would be one of generated code


_check_op.register_fake(lambda x, op, name: None)
keep_when_compiled(_check_op)


def check_tensor(x: torch.Tensor, op: str, name: str | None) -> None:
    if torch.compiler.is_compiling():
        _check_op(x.detach(), op, name)
    else:
        _check(x, op, name)
