"""A user's jax kernels and optimizer. Each has one fault, which is gone while the variable MENDED is set."""

import os

import jax
import jax.numpy as jnp
import optax


def mended():
    return "MENDED" in os.environ


def tanh(x):
    @jax.custom_vjp
    def with_rule(x):
        return jnp.tanh(x)

    with_rule.defvjp(lambda x: (jnp.tanh(x), jnp.tanh(x)), lambda y, g: (g * (1 - (y * y if mended() else y)),))
    return with_rule(x)


def flip(x, axis):
    return jnp.flip(x, axis) if mended() else x


def multiply(a, b):
    return a * (b if mended() else jax.lax.stop_gradient(b))


def sgd(lr, momentum):
    return optax.sgd(lr, momentum, nesterov=not mended())
