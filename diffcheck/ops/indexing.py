"""Ops that read by id, and so scatter their gradient."""

from diffcheck.native.namespace import Namespace, Tensor

from .declaration import Rule, op


@op(
    "table[V, D], ids[...]: ids(V)",
    reduces="",
    torch=lambda F, table, ids: F.embedding(ids, table),
    jax=lambda jnp, table, ids: jnp.take(table, ids, axis=0),
)
def embedding(xp: Namespace, table: Tensor, ids: Tensor) -> Rule:
    def vjp(g: Tensor) -> Tensor:
        gradient = xp.zeros_like(table)
        xp.add.at(gradient, ids, g)
        return gradient

    return xp.take(table, ids, axis=0), vjp
