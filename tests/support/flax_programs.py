"""Training steps in flax, for the tracer."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.training.dynamic_scale import DynamicScale

X = jnp.arange(8.0).reshape(4, 2) / 8


def nnx_parts():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)


@nnx.jit
def nnx_step(model, optimizer, shift):
    """With a shift of 0, its loss is finite and its gradients are not."""
    loss, gradients = nnx.value_and_grad(lambda model: jnp.sqrt(model(X) * 0 + shift).sum())(model)  # root
    optimizer.update(model, gradients)
    return loss


def scaled_step(factor=100.0, shift=1.0, guards=True):
    """Its float16 gradient is the factor times the scale."""

    def loss(w):
        return (w.astype("float16").astype("float32") * factor + jnp.sqrt(w * 0 + shift)).sum()  # scaled

    def step(w, scale):
        scale, is_finite, _, gradient = scale.value_and_grad(loss)(w)
        new = w - 1e-9 * gradient
        return jnp.where(is_finite, new, w) if guards else new, scale, optax.tree.norm(gradient)

    return jax.jit(step)


def train(step, steps, **options):
    w, scale = jnp.ones(2), DynamicScale(**options)
    for _ in range(steps):
        w, scale, *_ = step(w, scale)
    return float(scale.scale)
