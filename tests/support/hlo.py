"""Finds copies in compiled programs."""

import math
import re

import jax
import numpy as np
from jax import lax

import jaxreplay as jr
from tests.support.kinds import ENVS
from tests.support.spellings import OLD_EMITTERS

CAPACITY = 2**22  # never allocated


def compiled(function, *args, **jit_options):
    """The program that users get, whatever code generator the tests have chosen for speed."""
    options = {"xla_cpu_use_fusion_emitters": True} if OLD_EMITTERS else None
    return jax.jit(function, **jit_options).lower(*args).compile(options)


def optimized(function):
    """`jax.jit` with LLVM's optimizations, for a program that runs longer than it compiles."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 3})


def compile_loop(kind, make, order, members=()):
    def loop(buffer, steps, keys):
        return lax.scan(lambda b, xs: order(kind, b, *xs), buffer, (steps, keys))

    steps = kind.inputs(np.random.default_rng(0), (*members, 3, ENVS))
    keys = jax.random.split(jax.random.key(0), (*members, 3))
    if members:
        loop, make = jax.vmap(loop), jax.vmap(make, axis_size=members[0])
    return compiled(loop, jax.eval_shape(make), steps, keys, donate_argnums=0)


def large_copies(program, limit, only_in_loops=False):
    """Copies of `limit` elements or more, outside the rank sampler's merge."""
    found = []
    for computation in program.as_text().split("\n\n"):
        if "rank_merge" in computation or (only_in_loops and computation.startswith("ENTRY")):
            continue
        shapes = re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", computation)
        found += [shape for shape in shapes if math.prod(map(int, shape.split(","))) >= limit]
    return found


def assert_no_copy(kind, sampler, order, members=()):
    program = compile_loop(kind, lambda: kind.make(sampler, CAPACITY), order, members)
    # The smallest arrays that grow with capacity are a bitmap's, at 1/64 of it for sequences.
    assert not (found := large_copies(program, CAPACITY // 64 * math.prod(members))), found
    if not isinstance(sampler, jr.RankBased):  # whose merge needs scratch
        assert program.memory_analysis().temp_size_in_bytes < CAPACITY // 8 * math.prod(members)
