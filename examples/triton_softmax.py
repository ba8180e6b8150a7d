"""A Triton softmax with its backward: sound, and with a planted fault in the tail mask.

Run on a GPU: python examples/triton_softmax.py
Without one, in Triton's interpreter: TRITON_INTERPRET=1 python examples/triton_softmax.py
"""

import math
import os

import torch
import triton
import triton.language as tl

import diffcheck


@triton.jit
def forward_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr, TAIL: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * n + columns, columns < n
    x = tl.load(x_ptr + places, mask=inside, other=TAIL).to(tl.float32)
    weights = tl.exp(x - tl.max(x, 0))
    tl.store(y_ptr + places, weights / tl.sum(weights, 0), mask=inside)


@triton.jit
def backward_kernel(y_ptr, g_ptr, out_ptr, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * n + columns, columns < n
    y = tl.load(y_ptr + places, mask=inside, other=0.0).to(tl.float32)
    g = tl.load(g_ptr + places, mask=inside, other=0.0).to(tl.float32)
    tl.store(out_ptr + places, y * (g - tl.sum(g * y, 0)), mask=inside)


def launch(kernel, *arrays, **constants):
    """One program for each row."""
    out, n = torch.empty_like(arrays[0], memory_format=torch.contiguous_format), arrays[0].shape[-1]
    if out.numel():
        inputs = (each.contiguous() for each in arrays)
        kernel[(out.numel() // n,)](*inputs, out, n, BLOCK=triton.next_power_of_2(n), **constants)
    return out


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(context, x, tail):
        y = launch(forward_kernel, x, TAIL=tail)
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context, g):
        return launch(backward_kernel, *context.saved_tensors, g), None


def sound(x):
    return Softmax.apply(x, -math.inf)


def faulty(x):
    return Softmax.apply(x, 0.0)  # past the end of a row it loads zeros, and each adds exp(0 - max) to the sum


if __name__ == "__main__":
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    settings = {
        "like": "softmax",
        "device": "cpu" if is_interpreted else "cuda",
        "dtypes": "float32" if is_interpreted else None,
        "precision": "fast-math",  # tl.exp is an approximation
        "limits": diffcheck.Limits(sizes={"N": range(1, 8193), "...": range(300)}),  # a row must fit one block
    }
    print(diffcheck.assert_correct(sound, **settings))
    print(diffcheck.check(faulty, **settings).findings[0])
