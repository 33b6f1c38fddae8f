"""Calls NumPy code from inside a compiled program.

`jax.pure_callback` first puts its arguments on a CPU device. That fails where JAX has no CPU back
end. And a large copy waits for a free thread, which never comes if the program has the only one.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

_call = Primitive("call_host")


def call_host(
    function: Callable[[np.ndarray], np.ndarray], x: Array, shape: tuple[int, ...], dtype: Any
) -> Array:
    """`function(x)`, of this shape and dtype. It must be pure, and must not call JAX.

    Under `vmap`, its argument and its result have further leading axes.
    """
    return _call.bind(x, function=function, shape=shape, dtype=dtype)


def _lowered(context: Any, x: Any, *, function: Any, **_: Any) -> Any:
    return mlir.emit_python_callback(
        context,
        lambda x: (function(x),),
        None,
        [x],
        context.avals_in,
        context.avals_out,
        has_side_effect=False,
        **_if_known(mlir.emit_python_callback, returns_token=False),
    )[0]


def _batched(args: Any, axes: Any, *, shape: tuple[int, ...], **params: Any) -> tuple[Array, int]:
    x = jnp.moveaxis(args[0], axes[0], 0)
    return _call.bind(x, shape=(len(x), *shape), **params), 0


def _eager(x: Array, *, function: Any, **_: Any) -> Array:
    return jnp.asarray(function(np.asarray(x)))


def _if_known(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """Those `options` that this version of JAX's `function` has."""
    return {k: x for k, x in options.items() if k in inspect.signature(function).parameters}


_call.def_impl(_eager)
_call.def_abstract_eval(lambda _, *, function, shape, dtype: jax.core.ShapedArray(shape, dtype))
batching.primitive_batchers[_call] = _batched
# On a TPU each call needs a channel of its own, so JAX must not reuse an earlier lowering.
mlir.register_lowering(_call, _lowered, **_if_known(mlir.register_lowering, cacheable=False))
