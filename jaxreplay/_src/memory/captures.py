"""The user's steps and transforms: which of their values are traced, and which are captured.

A compiled function keeps the first value of whatever it captured. So each function is traced again
at its calls 2, 4, 8 and so on, and also by the clock. A trace that differs from the first is an
error.
"""

import dataclasses
import functools
import hashlib
import math
import types
from collections.abc import Callable, Hashable, Iterator
from time import monotonic
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._src.xla.dtypes import key_bits

_MOST_FUNCTIONS = 64  # that a memory remembers
_LEAST_WAIT = 1.0  # in seconds, between the traces that the clock calls for
_WAIT_FACTOR = 100  # A wait is this many times its trace's time, so those cost a run at most 1%.
_PARTIALS = functools.partial, jax.tree_util.Partial
_JITTED = type(jax.jit(abs))


class Watched:
    """One function, for one memory. Make it with `watch`, and call `count` after each use."""

    def __init__(self, known: dict[Hashable, "Watched"], key: Hashable, name: str) -> None:
        self.function: Any = None  # as it was last passed
        self.arrays: list[Any] = []  # that it was last passed with, if it is a partial
        self.programs: dict[Hashable, Any] = {}  # that have been compiled from it
        self._known, self._key, self._name, self._calls = known, key, name, 0
        self._due_at = math.inf  # the time of the next check
        self._inputs: Any = None  # the types and the structure of its first call's arguments
        # Another setting of JAX's, such as the precision, rightly gives another trace. `jit` runs
        # this once under each, just as it compiles the function anew.
        self._traces: list[list[str]] = []
        self._remember = jax.jit(lambda: self._traces.append(self._trace()))

    def __call__(self, arrays: list[Any], *args: Any) -> Any:
        """Inside a program, the function with these tracers in place of its arrays."""
        if self._inputs is None and not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            leaves, structure = jax.tree.flatten((arrays, *args))
            self._inputs = list(map(jax.typeof, leaves)), structure
        return _with_arrays(self.function, iter(arrays))(*args)

    def count(self) -> None:
        """A function whose first use fails is forgotten, so that the user can mend it."""
        self._calls += 1
        if self._inputs and not self._traces:
            try:
                self._remember.trace()
            except Exception:  # It needs its jit, or allows one trace (chex.assert_max_traces).
                self._inputs = ()
        if self._calls == 1:
            self._known[self._key] = self
            if len(self._known) > _MOST_FUNCTIONS:
                del self._known[next(iter(self._known))]

    @property
    def is_due(self) -> bool:
        """Whether the next call's number is a power of 2, or the last check was long ago."""
        return self._calls & (self._calls + 1) == 0 or monotonic() > self._due_at

    def change(self) -> tuple[str, str] | None:
        """The first difference between an earlier trace and a new one, if there is any."""
        if not self._traces:
            return None
        with jax.no_tracing(False):
            self._remember.trace()
            if (now := self._trace()) in self._traces:
                return None
            again = self._trace()
        # What differs from one trace to the next is no captured value: checkify numbers its errors.
        changes = [
            [(old, x) for old, x, y in zip(earlier, now, again, strict=False) if old != x == y]
            for earlier in self._traces
        ]
        return changes[0][0] if all(changes) else None

    def check(self) -> None:
        """Raise if the function has captured a value that is no longer what it was."""
        start = monotonic()
        if change := self.change():
            old, new = change
            detail = f" ({old} is now {new})" if "=" in old and "=" in new else ""
            through = "in `state`, or " if self._name == "step" else ""
            raise ValueError(
                f"{self._name} has captured a value that has changed since it was compiled{detail},"
                f" and would go on using the old one. Pass the value in: {through}as an array in "
                f"functools.partial({self._name}, value=array), which compiles nothing. If you "
                f"have changed the code, define {self._name} again."
            )
        end = monotonic()
        self._due_at = end + max(_LEAST_WAIT, _WAIT_FACTOR * (end - start))

    def _trace(self) -> list[str]:
        inputs, structure = self._inputs

        def call(*leaves: Any) -> Any:  # JAX caches a trace by identity, so this must be new.
            arrays, *args = structure.unflatten(leaves)
            return _without_jit(_with_arrays(self.function, iter(arrays)))(*args)

        with jax.disable_jit(False), jax.transfer_guard("allow"):
            traced = jax.make_jaxpr(call)(*inputs)
            with jax.ensure_compile_time_eval():
                return list(_described(traced))


def watch(known: dict[Hashable, Watched], function: Any, name: str, rare: bool = False) -> Watched:
    """The entry for `function` among those `known`, checked if that is due.

    A function whose calls are `rare` is compared at each, and compiled anew if it has changed.
    """
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {type(function).__name__}.")
    arrays: list[Any] = []
    key = name, _function_key(function, arrays)
    watched = known.get(key) or Watched(known, key, name)
    watched.function, watched.arrays = function, arrays
    if rare and watched.change():
        if _without_jit(function) is not function:  # Its own jit would keep the old trace.
            watched.check()
        del known[key]
        return watch(known, function, name)
    if not rare and watched.is_due:
        watched.check()
    return watched


# Partials


def _is_traced(x: Any) -> bool:
    return isinstance(x, Array) or (
        isinstance(x, np.ndarray) and jnp.issubdtype(x.dtype, jnp.inexact)
    )


def _function_key(function: Any, arrays: list[Any]) -> Hashable:
    """What is equal for two functions that can share a program. Collects a partial's `arrays`."""
    if type(function) not in _PARTIALS:
        return _static_key(function)
    key = [_function_key(function.func, arrays), *function.keywords]
    for argument in (*function.args, *function.keywords.values()):
        leaves, structure = jax.tree.flatten(argument)
        key.append(structure)
        for x in leaves:
            if _is_traced(x):
                # JAX might read a NumPy array after the call has returned.
                arrays.append(x if isinstance(x, Array) else np.array(x))
                key.append((x.shape, x.dtype))
            else:
                key.append(_function_key(x, arrays))
    return tuple(key)


def _with_arrays(function: Any, arrays: Iterator[Any]) -> Callable[..., Any]:
    """`function`, with `arrays` in place of those that `_function_key` collected."""
    if type(function) not in _PARTIALS:
        return function

    def replaced(argument: Any) -> Any:
        if not any(_is_traced(x) or type(x) in _PARTIALS for x in jax.tree.leaves(argument)):
            return argument
        return jax.tree.map(
            lambda x: next(arrays) if _is_traced(x) else _with_arrays(x, arrays), argument
        )

    return functools.partial(
        _with_arrays(function.func, arrays),
        *map(replaced, function.args),
        **{name: replaced(x) for name, x in function.keywords.items()},
    )


def _static_key(value: Any) -> Hashable:
    if isinstance(value, types.FunctionType | types.MethodType):
        return value
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    try:
        hash(value)
    except TypeError:
        return id(value)  # Its entry keeps it alive, in `function`.
    return value, _types(value)


def _types(value: Any) -> Any:
    """The types of `value` and its parts, and the signs of floats: 1 == 1.0, and 0.0 == -0.0."""
    if isinstance(value, tuple | frozenset):
        return type(value), tuple(map(_types, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (x.name for x in dataclasses.fields(value) if x.compare)
        return type(value), tuple(_types(getattr(value, name, None)) for name in fields)
    return type(value), isinstance(value, float | np.floating) and math.copysign(1, value)


# Comparing traces


def _without_jit(function: Any) -> Any:
    """`function` without an outermost `jax.jit`, whose cached trace would hide any change.

    The result is only traced. What runs is the user's function, with its jit's options.
    """
    if isinstance(function, _JITTED):
        return _without_jit(function.__wrapped__)  # type: ignore[attr-defined]
    if isinstance(function, types.MethodType) and isinstance(function.__func__, _JITTED):
        return types.MethodType(_without_jit(function.__func__), function.__self__)
    if type(function) in _PARTIALS and (bare := _without_jit(function.func)) is not function.func:
        return functools.partial(bare, *function.args, **function.keywords)
    return function


def _described(x: Any) -> Iterator[str]:
    """A trace's operations and numbers. Its own text omits arrays, and shows objects' addresses."""
    if isinstance(x, tuple | list):
        for part in x:
            yield from _described(part)
    elif isinstance(x, int | float | complex):
        yield repr(x)
    elif hasattr(x, "__array__") and not isinstance(x, type):
        yield _described_array(x)
    elif hasattr(x, "eqns"):
        yield from _described(getattr(x, "consts", ()))
        jaxpr = getattr(x, "jaxpr", x)
        numbers = {variable: i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def operand(variable: Any) -> str:
            if hasattr(variable, "val"):  # a literal
                return _described_array(variable.val)
            return str(numbers.setdefault(variable, len(numbers)))

        for equation in jaxpr.eqns:
            yield equation.primitive.name
            yield from map(operand, [*equation.invars, *equation.outvars])
            yield from _described(list(equation.params.values()))
        yield from map(operand, jaxpr.outvars)


def _described_array(x: Any) -> str:
    array = np.asarray(key_bits(x) if isinstance(x, Array) else x)
    if array.size == 1:
        return f"{array.dtype}={array.item()!r}"
    return f"{array.dtype}{list(array.shape)}={hashlib.sha256(array.tobytes()).hexdigest()[:12]}"
