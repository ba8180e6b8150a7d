"""A user's own ops. Their faults are gone while the variable MENDED is set.

A declaration lasts as long as its process, so the tests import this only in child processes.
"""

import os

import diffcheck


def in_torch(F, x, lambd):
    import os  # a binding is copied into repros, so it can use nothing round it

    return F.softshrink(x, lambd if "MENDED" in os.environ else lambd / 2)


def in_jax(jnp, x, lambd):
    import os

    return x - jnp.clip(x, -lambd if "MENDED" in os.environ else 0, lambd)


@diffcheck.op("x[...]", lambd=(0.5, 2.0), torch=in_torch, jax=in_jax)
def shrink(xp, x, lambd):
    slope = (xp.abs(x) > lambd).astype(x.dtype)
    return x - xp.clip(x, -lambd, lambd), lambda g: g * xp.subgradient(xp.abs(x) == lambd, 0, 1, slope)


@diffcheck.op("x[...]")
def cube(xp, x):
    return x * x * x, lambda g: g * (3 if "MENDED" in os.environ else 2) * x * x


# Sound, and with each keyword and kind of option that the manual describes.
@diffcheck.op(
    "x[..., N]",
    name="centre",
    axis=diffcheck.Axis(),
    invariants=[diffcheck.Invariant("the gradient sums to 0", ("gradient of x",), "axis")],
    sizes={"N": [2, 3, 8]},
    batch_ranks=[0, 1],
    reduces="N",
    gaps={"torch forward": "it has no rule"},
)
def subtract_mean(xp, x, axis):
    return x - xp.mean(x, axis=axis, keepdims=True), lambda g: g - xp.mean(g, axis=axis, keepdims=True)


@diffcheck.op(
    "x[B, N]",
    width=diffcheck.SizeOf("N"),
    k=diffcheck.FromShape(lambda shape: [1, shape[-1]]),
    frozen=(False, True),
    requires=lambda N, frozen: N > 1 or not frozen,
    alters_gradient=["frozen"],
    rows="B",
)
def scaled(xp, x, width, k, frozen):
    assert width == x.shape[-1] and k in (1, width) and (width > 1 or not frozen)
    return x * (k / width), lambda g: g * (0 if frozen else k / width)


@diffcheck.op("x[...]: between(0.5, 2)")
def special(xp, x):
    assert xp.exact(x).shape == xp.inexact(x).shape == xp.digamma(x).shape == xp.ndtr(x).shape
    return xp.erf(x) + xp.erfc(x) + xp.expit(x), lambda g: g * xp.expit(x) * xp.expit(-x)
