"""Execution paths: the ways in which a backend can run the same op."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from diffcheck.errors import require_known

if TYPE_CHECKING:
    from diffcheck.ops.declaration import Op

FORWARD, SECOND = "forward", "second"
TANGENT_PATHS = (FORWARD, SECOND)
TANGENT_DTYPES = ("float32", "float64")  # in a half type, rounding would swamp what finite differences can tell


@dataclass(frozen=True)
class ExecutionPath:
    runs: str
    is_costly: bool = False  # it takes a second or more for each new signature
    devices: tuple[str, ...] = ("cpu", "cuda")


_NATIVE = {"eager": ExecutionPath("diffcheck's own implementation")}
# The first of each backend is its usual one.
PATHS = {
    "numpy": _NATIVE,
    "cupy": _NATIVE,
    "torch": {
        "eager": ExecutionPath("the op and its backward, as they are called"),
        "compile": ExecutionPath("the same under `torch.compile`, with static shapes", is_costly=True),
        FORWARD: ExecutionPath("forward mode, with dual tensors"),
        SECOND: ExecutionPath("the backward of the backward"),
        "sdpa-math": ExecutionPath("attention on the math back end"),
        "sdpa-flash": ExecutionPath("attention on the flash back end"),
        "sdpa-efficient": ExecutionPath("attention on the memory-efficient back end", devices=("cuda",)),
        "sdpa-cudnn": ExecutionPath("attention on cuDNN", devices=("cuda",)),
    },
    "jax": {
        "jit": ExecutionPath("the op and its `vjp` under one `jit`"),
        "eager": ExecutionPath("the same without `jit`", is_costly=True),
        "vmap": ExecutionPath("the same under `vmap`, as the second of a batch of two", is_costly=True),
        FORWARD: ExecutionPath("forward mode, with `jvp`", is_costly=True),
        SECOND: ExecutionPath("the `vjp` of the `vjp`", is_costly=True),
    },
}
PATH_NAMES = tuple(dict.fromkeys(name for paths in PATHS.values() for name in paths))


def usual_path(backend: str) -> str:
    return next(iter(PATHS[backend]))


def chosen_path(backend: str, path: str | None) -> str:
    return usual_path(backend) if path is None else require_known(f"path of {backend}", path, PATHS[backend])


def applies(op: "Op", backend: str, path: str) -> bool:
    """Whether the path means anything for the backend's own version of the op."""
    if backend not in ("numpy", "cupy", *op.bindings):
        return False
    return not path.startswith("sdpa-") or "scaled_dot_product_attention" in op.bindings[backend].__code__.co_names


def gaps(op: "Op") -> dict[str, str]:
    """Why the op doesn't run on a backend, or on one of its paths, by such names as "jax" and "torch forward"."""
    unbound = {backend: "the op has no binding for it" for backend in ("torch", "jax") if backend not in op.bindings}
    return unbound | dict(op.gaps)
