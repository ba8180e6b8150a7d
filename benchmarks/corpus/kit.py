"""Turns a kernel that is written once into a torch or jax function, as a user would hand it to `check`.

A kernel takes `xp`, then `bug` if it has a planted fault, then the op's arguments. It returns its output with a
hand-written backward, which becomes an `autograd.Function` or a `custom_vjp`, or with `autodiff` the output alone.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace

import diffcheck

_SHARED = """abs clip cumsum exp expm1 log log1p logaddexp maximum mean minimum moveaxis ones_like sqrt stack sum tanh
where zeros_like"""


@cache
def namespace(framework):
    if framework == "torch":
        import torch

        return SimpleNamespace(
            **{
                name: getattr(torch, name)
                for name in [*_SHARED.split(), "erf", "sigmoid", "rsqrt", "arange", "cumprod"]
            },
            torch=torch,
            max=torch.amax,
            concat=torch.cat,
            flip=lambda x, axis: x.flip(axis),
            cast=lambda x, dtype: x.to(dtype),
            wide=lambda x: x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x,
            constant=torch.Tensor.detach,
            scatter_add=lambda into, ids, rows: into.index_add(0, ids, rows),
            scatter_set=lambda into, ids, rows: into.index_put((ids,), rows),
            float16=torch.float16,
        )
    import jax
    import jax.numpy as jnp

    return SimpleNamespace(
        **{name: getattr(jnp, name) for name in [*_SHARED.split(), "max", "flip", "arange", "cumprod", "float16"]},
        concat=jnp.concatenate,
        erf=jax.lax.erf,
        sigmoid=jax.nn.sigmoid,
        rsqrt=jax.lax.rsqrt,
        cast=lambda x, dtype: x.astype(dtype),
        wide=lambda x: x.astype(jnp.promote_types(x.dtype, "float32")) if jnp.issubdtype(x.dtype, jnp.floating) else x,
        constant=jax.lax.stop_gradient,
        scatter_add=lambda into, ids, rows: into.at[ids].add(rows),
        scatter_set=lambda into, ids, rows: into.at[ids].set(rows),
    )


def _with_torch_backward(rule, *arrays):
    import torch

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, *inputs):
            output, context.rule = rule(*inputs)
            return output

        @staticmethod
        def backward(context, upstream):
            return context.rule(upstream)

    return Kernel.apply(*arrays)


def _with_jax_backward(rule, *arrays):
    import jax

    kernel = jax.custom_vjp(lambda *inputs: rule(*inputs)[0])
    kernel.defvjp(lambda *inputs: (rule(*inputs)[0], inputs), lambda inputs, upstream: rule(*inputs)[1](upstream))
    return kernel(*arrays)


@dataclass(frozen=True)
class Entry:
    kernel: Callable
    like: str
    kind: str | None  # of the planted fault
    frameworks: tuple[str, ...]
    autodiff: bool
    widens: bool  # half types are cast to float32 on the way in, and back on the way out
    needs: int  # the fewest input elements that can show the fault, where that is over 8
    settings: dict  # for `check`, where the kernel exists in one dtype or size only
    warns: str | None  # of a sound kernel: words that one of its warnings must have
    expects: str  # of its fault: "error", "warning" or "warning at least"

    @property
    def name(self):
        return self.kernel.__name__

    def check(self, framework, bug, seed):
        return diffcheck.check(self.build(framework, bug), self.like, framework=framework, seed=seed, **self.settings)

    def is_judged_rightly(self, report, bug):
        if bug:
            is_warned = report.ok and bool(report.warnings)
            outcomes = {"error": bool(report.findings), "warning": is_warned}
            return outcomes.get(self.expects, any(outcomes.values()))
        return report.ok and (self.warns is None or any(self.warns in str(each) for each in report.warnings))

    def build(self, framework, bug=False):
        xp = namespace(framework)
        kernel = partial(self.kernel, xp, *[bug] * (self.kind is not None))
        widen = xp.wide if self.widens else lambda array: array

        def function(*arrays, **options):
            dtype = arrays[0].dtype
            if self.autodiff:
                return xp.cast(kernel(*map(widen, arrays), **options), dtype)

            def rule(*inputs):
                output, backward = kernel(*map(widen, inputs), **options)

                def gradients(upstream):
                    given = backward(widen(upstream))
                    listed = given if isinstance(given, tuple) else (given,)
                    narrowed = tuple(None if each is None else xp.cast(each, dtype) for each in listed)
                    return narrowed + (None,) * (len(inputs) - len(listed))

                return xp.cast(output, dtype), gradients

            return (_with_torch_backward if framework == "torch" else _with_jax_backward)(rule, *arrays)

        function.__signature__, function.__name__ = inspect.signature(kernel), self.name
        return function


ENTRIES = []


def entry(like, kind=None, *, jax=False, autodiff=False, widens=True, needs=0, warns=None, expects="error", **settings):
    def register(kernel):
        ENTRIES.append(
            Entry(kernel, like, kind, ("torch", "jax")[: 1 + jax], autodiff, widens, needs, settings, warns, expects)
        )
        return kernel

    return register


@dataclass(frozen=True)
class Whole:
    """A torch kernel as its author would write it, with the call that checks it. The peers don't take these."""

    kernel: Callable  # takes `bug`, and returns the subject and the keywords of its check
    kind: str
    lacks: str | None  # the property whose warning the fault must get, and its twin must not; None for an error
    is_optimizer: bool

    frameworks, needs, settings, warns, like = ("torch",), 9, None, None, None

    @property
    def name(self):
        return self.kernel.__name__

    def check(self, framework, bug, seed):
        subject, settings = self.kernel(bug)
        check = diffcheck.check_optimizer if self.is_optimizer else diffcheck.check
        return check(subject, framework=framework, seed=seed, **settings)

    def is_judged_rightly(self, report, bug):
        if self.lacks is None:
            return bool(report.findings) if bug else report.ok
        return report.ok and bug == any(each.excuse == self.lacks for each in report.warnings)


def whole(kind, *, lacks=None, optimizer=False):
    def register(kernel):
        ENTRIES.append(Whole(kernel, kind, lacks, optimizer))
        return kernel

    return register
