"""Jits a function of a buffer's leaves, in the way that suits what it turns out to do."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn

from jaxreplay._src.xla.compat import one_thread_options

# XLA hands CPU kernels to other threads, even to write one row. For a few rows, the hand-over takes
# longer than the work.
_WORTH_SPLITTING = 2**17  # elements in a result


class Program:
    """`function(leaves, *args)`. The arguments of the first call decide how it is compiled."""

    def __init__(self, function: Callable[..., Any], donates: bool) -> None:
        self.plain = jax.jit(function)
        self._donated = (0,) if donates else ()
        self._run: Any = None

    def prepare(self, leaves: list[Array], *args: Any) -> "Program":
        if self._run is None:
            equations = list(nested(self.plain.trace(leaves, *args).jaxpr.eqns))
            self.calls_back = any("callback" in x.primitive.name for x in equations)
            options = options_for(equations, leaves)
            self._run = jax.jit(self.plain, donate_argnums=self._donated, compiler_options=options)
        return self

    def __call__(self, *args: Any) -> Any:
        return (self._run or self.prepare(*args)._run)(*args)


def nested(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """The equations, and those of their loops, branches and calls."""
    for equation in equations:
        yield equation
        for value in equation.params.values():
            for part in value if isinstance(value, tuple | list) else [value]:
                yield from nested(getattr(part, "eqns", ()))


def options_for(equations: Iterable[JaxprEqn], resident: Iterable[Array]) -> dict[str, Any]:
    """Compiler options. A result as large as a `resident` array is that array, changed in place."""
    sizes = {math.prod(getattr(x.aval, "shape", ())) for eqn in equations for x in eqn.outvars}
    largest = max(sizes - {x.size for x in resident}, default=0)
    return one_thread_options() if largest < _WORTH_SPLITTING else {}
