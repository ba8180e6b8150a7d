"""All that a plug-in imports. docs/backends.md is the tutorial."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from diffcheck.adapter.backend import PluggedBackend
from diffcheck.running.registry import register

__all__ = ["Plugin"]


class Plugin:
    """Tells diffcheck how to run a framework. To define a subclass that has a `name` is to register it.

    Its functions are static, because their source is copied into repro scripts, together with the imports, functions
    and constants of their module that they use.
    """

    name: ClassVar[str]  # for --backends and framework=, and of the entry point. Best that of the framework's package.
    package: ClassVar[str]  # the framework's, as it is imported, if that is not `name`
    array_type: ClassVar[type | tuple[type, ...]]
    namespace: ClassVar[Any] = None  # a module with functions of the array API standard; those bind by themselves
    # By the catalogue's names. A binding takes the op's arrays, and the options that it names. None unbinds an op.
    ops: ClassVar[Mapping[str, Callable[..., Any] | None]] = {}
    # Each takes `params`, and the hyperparameters that it names. Its result is passed to `step`.
    optimizers: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    # Parts of the messages by which the framework says that it doesn't take an input. NotImplementedError says so too.
    refusals: ClassVar[Sequence[str]] = ()

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            register(PluggedBackend(cls, Plugin))

    @staticmethod
    def from_numpy(values: Any) -> Any:
        """One of the framework's arrays, of the same dtype. bfloat16 is that of ml_dtypes."""
        raise NotImplementedError

    @staticmethod
    def to_numpy(x: Any) -> Any:
        """The inverse."""
        raise NotImplementedError

    @staticmethod
    def vjp(function: Callable[..., list[Any]], inputs: list[Any], upstream: list[Any]) -> tuple[Any, Any]:
        """The list that `function(*inputs)` returns, and a list of the gradient of each input, or None for it.

        `upstream` has a gradient for each output. Without this function, only forward passes are checked.
        """
        raise NotImplementedError

    @staticmethod
    def parameter(x: Any) -> Any:
        """An array as an optimizer takes it."""
        return x

    @staticmethod
    def step(optimizer: Any, params: list[Any], gradients: list[Any]) -> list[Any]:
        """Takes one step, and returns the parameters."""
        raise NotImplementedError

    @staticmethod
    def after_fork() -> None:
        """Cases run in a forked child, so that a crash is a finding. This restarts threads that the child lacks."""
