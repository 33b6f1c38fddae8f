"""Runs a JAX function in stages, between which NumPy reads the rows that it asked for.

The function calls `fetch` as it would a gather. Its traced program is then cut at each fetch whose
result is used. So stacks, padding, mixtures and users' transforms work on host leaves unchanged,
and no host leaf is read that the result does not need.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.interpreters import batching, mlir

from jaxreplay._src.host.programs import nested, options_for
from jaxreplay._src.inputs.spec import Leaf
from jaxreplay._src.xla.compat import bind

Gather = Callable[[Any, np.ndarray], np.ndarray]  # (column, rows) -> their data


def fetch(rows: Array, column: Hashable, leaf: Leaf) -> Array:
    """The `rows` of a column that lies on the host. Only `Staged` can run it."""
    return _fetch_p.bind(rows, column=column, leaf=leaf)


def _refuse(*args: Any, column: Hashable, leaf: Leaf) -> Any:
    raise ValueError(
        f"this store keeps {leaf.path or 'the items'} on the host, from where it cannot be read "
        f"inside lax.scan, lax.cond or the like. Read it outside them, or use store='device'."
    )


_fetch_p = Primitive("jaxreplay_fetch")
_fetch_p.def_impl(_refuse)
_fetch_p.def_abstract_eval(
    lambda rows, *, column, leaf: jax.core.ShapedArray((*rows.shape, *leaf.shape), leaf.dtype)
)
mlir.register_lowering(_fetch_p, _refuse)
batching.defvectorized(_fetch_p)


class _Call(NamedTuple):
    """An equation, with numbers for its variables, since a jitted function may be inlined twice."""

    equation: JaxprEqn
    inputs: list[int]
    outputs: list[int]


class _Stage(NamedTuple):
    run: Callable[..., list[Array]]
    inputs: list[int]
    outputs: list[int]
    fetches: list[_Call]  # that become possible once it has run


class Staged:
    """`function`, compiled for arguments like `args`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        self._structure = jax.tree.structure(shapes)
        self._numbers = itertools.count()
        self._constants: dict[int, Any] = {}
        self._calls: list[_Call] = []
        self._arguments = [next(self._numbers) for _ in jax.tree.leaves(args)]
        self._results = self._inline(program, self._arguments)
        self._stages = list(self._cut())

    def __call__(self, gather: Gather, *args: Any) -> Any:
        values = dict(zip(self._arguments, jax.tree.leaves(args), strict=True))
        for stage in self._stages:
            results = stage.run(*(values[i] for i in stage.inputs))
            values.update(zip(stage.outputs, results, strict=True))
            for equation, (rows,), (data,) in stage.fetches:
                values[data] = gather(equation.params["column"], np.asarray(values[rows]))
        return jax.tree.unflatten(self._structure, [values[i] for i in self._results])

    def _inline(self, program: Any, arguments: list[int]) -> list[int]:
        """Append the calls of a closed jaxpr, and return the numbers of its results."""

        def constant(value: Any) -> int:
            self._constants[number := next(self._numbers)] = value
            return number

        def numbers(atoms: Iterable[Any]) -> list[int]:
            return [constant(x.val) if isinstance(x, Literal) else known[x] for x in atoms]

        jaxpr = program.jaxpr
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        known.update(zip(jaxpr.constvars, map(constant, program.consts), strict=True))
        for equation in jaxpr.eqns:
            inputs = numbers(equation.invars)
            if equation.primitive.name in ("jit", "pjit"):
                outputs = self._inline(equation.params["jaxpr"], inputs)
            else:
                outputs = [next(self._numbers) for _ in equation.outvars]
                self._calls.append(_Call(equation, inputs, outputs))
            known.update(zip(equation.outvars, outputs, strict=True))
        return numbers(jaxpr.outvars)

    def _cut(self) -> Iterable[_Stage]:
        """Each stage computes only what the next fetches need, and nothing is computed twice."""
        left = _needed(self._calls, self._results, effects=True)
        while fetches := _first_fetches(left):
            rows = [x.inputs[0] for x in fetches]
            now = _needed(left, rows, effects=False)
            done = set(map(id, now + fetches))
            left = [x for x in left if id(x) not in done]
            later = {*self._results, *(i for x in left for i in x.inputs)}
            kept = [i for x in now for i in x.outputs if i in later]
            yield self._stage(now, rows + kept, fetches)
        yield self._stage(left, self._results, [])

    def _stage(self, calls: list[_Call], outputs: list[int], fetches: list[_Call]) -> _Stage:
        own = {*self._constants, *(i for x in calls for i in x.outputs)}
        inputs = sorted({*outputs, *(i for x in calls for i in x.inputs)} - own)
        outputs = sorted(set(outputs))
        run = functools.partial(_evaluate, calls, self._constants, inputs, outputs)
        options = options_for(nested(x.equation for x in calls), ())
        return _Stage(jax.jit(run, compiler_options=options), inputs, outputs, fetches)


def _needed(calls: list[_Call], wanted: Iterable[int], effects: bool) -> list[_Call]:
    """The calls that lead to the `wanted` values, and perhaps those that have `effects`."""
    live, needed = set(wanted), []
    for call in reversed(calls):
        if not live.isdisjoint(call.outputs) or (effects and call.equation.effects):
            live.update(call.inputs)
            needed.append(call)
    return needed[::-1]


def _first_fetches(calls: list[_Call]) -> list[_Call]:
    """The fetches whose rows depend on no other."""
    late: set[int] = set()
    first = []
    for call in calls:
        if not late.isdisjoint(call.inputs):
            late.update(call.outputs)
        elif call.equation.primitive is _fetch_p:
            late.update(call.outputs)
            first.append(call)
    return first


def _evaluate(
    calls: list[_Call], constants: dict[int, Any], inputs: list[int], outputs: list[int], *args: Any
) -> list[Array]:
    values = constants | dict(zip(inputs, args, strict=True))
    for call in calls:
        results = bind(call.equation, [values[i] for i in call.inputs])
        values.update(zip(call.outputs, results, strict=True))
    return [values[i] for i in outputs]
