"""Every difference between the supported versions of JAX, and every use of its private parts."""

import contextlib
import functools
import inspect
import os
import re
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.experimental
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

T = TypeVar("T")
_VERSION = jax.__version_info__

# Whether a CPU transposes a batched array to read or write it at indices that are not batched.
TRANSPOSES_FOR_SHARED_INDICES = _VERSION < (0, 9)
# Names for the schedule that reuses memory, and so chains a CPU's kernels; the newest first.
_CHAINED: tuple[dict[str, Any], ...] = (
    {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"},
    {"xla_cpu_enable_concurrency_optimized_scheduler": False},
)


@functools.cache
def one_thread_options() -> dict[str, Any]:
    """Options for `jit` under which a CPU neither splits kernels nor runs many side by side."""
    # This option replaces the flag of the same name, so it repeats what the user put there.
    theirs = re.findall(r"--xla_disable_hlo_passes=['\"]?([^\s'\"]+)", os.getenv("XLA_FLAGS", ""))
    unsplit = {"xla_disable_hlo_passes": ",".join([*theirs, "cpu-parallel-task-assigner"])}
    options: dict[str, Any] = unsplit if _VERSION >= (0, 7, 2) else {}
    for schedule in _CHAINED:
        # XLA renames its options without notice, and refuses one that it does not know.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: None).lower().compile(schedule)
            return options | schedule
    return options


def cache_breaks_loops() -> bool:
    """Whether a CPU's loops of unknown length may be read from disk as loops of no turns."""
    config: Any = jax.config
    cached = config.jax_enable_compilation_cache and config.jax_compilation_cache_dir
    return _VERSION < (0, 6, 1) and bool(cached)


def varying_axes(tree: Any) -> frozenset[Any]:
    """The mesh axes along which any leaf varies, inside `shard_map`. JAX 0.5 tracks none."""
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(
        *(x.mat.varying if hasattr(x, "mat") else getattr(x, "vma", ()) for x in types)
    )


def vary(tree: T, axes: frozenset[Any]) -> T:
    """Mark every leaf as varying along `axes`, as a loop's carry must be inside `shard_map`."""

    def mark(leaf: Array) -> Array:
        missing = tuple(sorted(axes - varying_axes(leaf), key=str))
        if not missing:
            return leaf
        if hasattr(lax, "pcast"):
            return lax.pcast(leaf, missing, to="varying")
        return lax.pvary(leaf, missing)  # type: ignore[attr-defined]

    return jax.tree.map(mark, tree) if axes else tree


def as_carry(tree: T) -> T:
    """New arrays, in the types that operations will give them, as a loop's carry must be.

    They belong to an explicit current mesh, and vary along the axis of an enclosing `shard_map`.
    If that has several, nothing tells which the data will vary along. A wrong guess could not be
    undone, whereas without one JAX's error names the `pcast` that is needed.
    """
    if _VERSION < (0, 6):
        return tree
    mesh = jax.sharding.get_abstract_mesh()
    if AxisType.Explicit in mesh.axis_types:
        tree = jax.tree.map(lambda x: reshard(x, PartitionSpec()), tree)
    return vary(tree, frozenset(mesh.manual_axes)) if len(mesh.manual_axes) == 1 else tree


def current_mesh() -> Mesh | None:
    """The mesh that `jax.set_mesh` has set, if any."""
    mesh: Any = jax._src.mesh.get_concrete_mesh()  # The public name refuses to work under `jit`.
    return mesh if isinstance(mesh, Mesh) and not mesh.empty else None


def shard_map(
    function: Callable[..., T], mesh: Mesh, in_specs: Any, out_specs: PartitionSpec
) -> Callable[..., T]:
    if hasattr(jax, "shard_map"):
        return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
    from jax.experimental.shard_map import shard_map

    return shard_map(function, mesh, in_specs, out_specs, check_rep=False)  # loops have no rule


def reshard(leaf: Array, to: NamedSharding | PartitionSpec) -> Array:
    if hasattr(jax.sharding, "reshard"):
        return jax.sharding.reshard(leaf, to)
    from jax.experimental import shard  # type: ignore[attr-defined]

    return shard.reshard(leaf, to)


def unsplit(tree: T) -> T:
    """`tree`, with any leaf that is split over an explicit mesh axis on every device instead."""

    def whole(leaf: Any) -> Any:
        sharding = jax.typeof(leaf).sharding if isinstance(leaf, Array) else None
        if sharding is None or not any(sharding.spec):
            return leaf
        mesh = sharding.mesh if isinstance(leaf, jax.core.Tracer) else leaf.sharding.mesh
        return reshard(leaf, NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map(whole, tree)


def without_explicit_axes(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, replicated, with the compiler choosing the shardings inside.

    Under a `vmap` along an explicit mesh axis, JAX has no sharding rule for many gathers and loops.
    """
    types = (jax.typeof(x) for x in jax.tree.leaves(args) if isinstance(x, Array))
    meshes = jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in types)
    mesh = next((x for x in meshes if not x.empty), None)
    if mesh is None or AxisType.Explicit not in mesh.axis_types:
        return function(*args)
    kinds = zip(mesh.axis_names, mesh.axis_types, strict=True)
    axes = tuple(name for name, kind in kinds if kind == AxisType.Explicit)
    if _VERSION < (0, 7) or not hasattr(jax.sharding, "use_abstract_mesh"):
        raise NotImplementedError(
            "a buffer that is not `sharded` needs JAX 0.7.2 or later to work on a mesh with "
            "Explicit axes. Upgrade JAX, or make the axes Auto."
        )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=axes, out_sharding=PartitionSpec())(*args)


def wrap_key_data(bits: Array, dtype: Any) -> Array:
    if "dtype" in inspect.signature(jax.random.wrap_key_data).parameters:
        return jax.random.wrap_key_data(bits, dtype=dtype)
    return jax.random.wrap_key_data(bits, impl=dtype._impl)


def enable_x64(on: bool) -> contextlib.AbstractContextManager[Any]:
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(on)


def is_tracing() -> bool:
    """Whether the caller runs inside any transformation."""
    try:
        return not jax._src.core.trace_state_clean()
    except AttributeError:
        _warn_of_rename("trace_state_clean", "a ReplayMemory cannot refuse to be used inside jit")
        return False


def trace_of(value: Any) -> Any:
    """The transformation that is tracing `value`, or None."""
    try:
        return value._trace if isinstance(value, jax.core.Tracer) else None
    except AttributeError:
        _warn_of_rename("Tracer._trace", "an add that follows a sample may copy the buffer")
        return None


def _warn_of_rename(private_name: str, consequence: str) -> None:
    warnings.warn(
        f"JAX {jax.__version__} has no {private_name}, so {consequence}. Upgrade jaxreplay.",
        stacklevel=2,
    )


def register_check(primitive: Primitive, check: Callable[..., Any]) -> bool:
    """Let an elementwise `primitive` be vmapped, and make `checkify` run `check` in its place.

    Returns False if this JAX has no such registry.
    """
    try:
        from jax._src.checkify import check_p, checkify, error_checks
    except ImportError:
        return False

    def rule(*args: Any, **params: Any) -> tuple[Any, Array]:
        *context, operand = args  # what precedes the operand differs between versions
        error, _ = checkify(functools.partial(check, operand, **params))()
        leaves, structure = jax.tree.flatten(error)
        return error_checks[check_p](*context, *leaves, err_tree=structure, debug=True)[0], operand

    error_checks[primitive] = rule
    batching.defvectorized(primitive)
    return True
