"""A check on traced values that fails under `checkify` and costs nothing otherwise.

`checkify.debug_check` is that, except that its effect takes any jitted function that holds it off
JAX's fast dispatch path, at over 100 microseconds a call. The primitive here has no effect, and
turns into a check only when `checkify` meets it.
"""

from jax import Array
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxreplay._src.xla.compat import register_check

_expect_p = Primitive("jaxreplay_expect")
_expect_p.def_impl(lambda holds, *, message: holds)
_expect_p.def_abstract_eval(lambda holds, *, message: holds)
mlir.register_lowering(_expect_p, lambda ctx, holds, *, message: [holds])
_REGISTERED = register_check(_expect_p, lambda holds, message: checkify.check(holds.all(), message))


def expect(holds: Array, message: str) -> None:
    """Under `checkify`, fail with `message` unless all of `holds` is true."""
    if _REGISTERED:
        _expect_p.bind(holds, message=message)
    else:  # calls are slower, but still checked
        checkify.debug_check(holds.all(), message)
