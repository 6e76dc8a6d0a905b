"""Helpers that let jaxreg's compiled code run under any device mesh that a caller has set up.

A JAX mesh is a grid of devices with named axes. Each axis is of one of three kinds.

* On an Auto axis, XLA decides how arrays are sharded. Code needs no changes for that.
* On an Explicit axis, the sharding is part of an array's type, and many operations must state the
  sharding of their result. So that the formulas need not do this, `on_auto_axes` turns these axes
  to Auto while a program runs.
* Inside `shard_map` the axes are Manual, and each device runs the code on its own shard. An array's
  type then lists the axes along which it may "vary", that is, differ between devices. A loop's
  state must keep one type, so a constant that starts a loop has to be cast with `varying`.

`programs.kernel` and `loops.py` call these helpers, so most code need not know about meshes.
Without a mesh they change nothing.
"""

from collections.abc import Callable, Hashable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxreg.linalg.arrays import Array, is_traced

A = TypeVar("A")
T = TypeVar("T")
Axes: TypeAlias = tuple[str, ...]  # the names of some axes of a mesh


def _jax_arrays(tree: object) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def mesh_of(tree: object) -> AbstractMesh:
    """Return the mesh in force, or else that of the arrays. It is empty if there is neither."""
    current = jax.sharding.get_abstract_mesh()
    if not current.empty:
        return current

    for array in _jax_arrays(tree):
        mesh = jax.typeof(array).sharding.mesh
        if not mesh.empty:
            return mesh
    return current


# Explicit axes


def _explicit_spec(array: Array) -> tuple[Hashable, ...]:
    """Return, for each axis of the array, the Explicit mesh axes that shard it, or None."""
    return tuple(jax.typeof(array).sharding.spec)


def _is_explicitly_sharded(array: Array) -> bool:
    return any(_explicit_spec(array))


def first_axis_split(array: Array) -> Axes:
    """Return the Explicit mesh axes over which the array's first axis is sharded, if any."""
    # The entry is None, a name or a tuple of names. Its leaves are the names in each case.
    entry = _explicit_spec(array)[0]
    return tuple(jax.tree.leaves(entry))


def replicated(array: Array) -> jax.Array:
    """Return the array whole on each device, if it is sharded over Explicit axes."""
    if not _is_explicitly_sharded(array):
        return jnp.asarray(array)
    mesh = jax.typeof(array).sharding.mesh
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec()))


def on_explicit_mesh(array: jax.Array) -> jax.Array:
    """Return the array, such that its tangent's type names the Explicit mesh in force.

    The tangent of an unsharded array may have a type with no mesh, even if the array's own type has
    one. JAX cannot turn a cotangent back from Auto axes to such a type. Any operation puts the mesh
    into the type, so this multiplies by 1, which XLA then drops.
    """
    if not jax.sharding.get_abstract_mesh().explicit_axes or not is_traced(array):
        return array
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    if is_float and not _is_explicitly_sharded(array):
        return 1 * array
    return array


def _as_function_of_arrays(
    function: Callable[[A], T], arguments: A
) -> tuple[Callable[..., T], list[jax.Array]]:
    """Return `function` as a function of the JAX arrays in `arguments` alone, and those arrays.

    The other leaves stay fixed, so a transformation of the new function does not trace them.
    """
    leaves, structure = jax.tree.flatten(arguments)

    def function_of_arrays(*arrays: jax.Array) -> T:
        remaining = iter(arrays)
        merged = [next(remaining) if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
        return function(jax.tree.unflatten(structure, merged))

    return function_of_arrays, _jax_arrays(leaves)


def on_auto_axes(function: Callable[[A], T], arguments: A, result: PartitionSpec) -> T:
    """Return `function(arguments)`, computed with any Explicit axes turned to Auto.

    The result has Explicit axes again, and is sharded as `result` says. Call this under `jit`.
    """
    mesh = mesh_of(arguments)
    if not mesh.explicit_axes:
        return function(arguments)

    function_of_arrays, arrays = _as_function_of_arrays(function, arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        with_auto_axes = jax.sharding.auto_axes(
            function_of_arrays, axes=mesh.explicit_axes, out_sharding=result
        )
        return with_auto_axes(*map(on_explicit_mesh, arrays))


def on_batch_shards(function: Callable[[A], T], arguments: A, batch: Array) -> T:
    """Return `function(arguments)`, with each device computing the results for its own shard.

    `batch` is one of the arrays in `arguments`, such as a list of lams. Every array of the result
    must have a first axis that matches that of `batch`. If the batch is not sharded, this is
    `on_auto_axes` with a replicated result.
    """
    batch_axes = first_axis_split(batch)
    function_of_arrays, arrays = _as_function_of_arrays(function, arguments)
    others_are_sharded = any(_is_explicitly_sharded(a) for a in arrays if a is not batch)

    # If the rows of X may be sharded too, their sums need a `shard_map` of their own. XLA rejects
    # the derivative of one `shard_map` inside another, so splitting the batch is then left to XLA.
    if not batch_axes or others_are_sharded or mesh_of(batch).auto_axes:
        return on_auto_axes(function, arguments, PartitionSpec())

    batch_spec = PartitionSpec(batch_axes)
    in_specs = tuple(batch_spec if array is batch else PartitionSpec() for array in arrays)

    def on_each_shard(arrays: list[jax.Array]) -> T:
        mapped = jax.shard_map(
            function_of_arrays,
            in_specs=in_specs,
            out_specs=batch_spec,
            axis_names=frozenset(batch_axes),
        )
        return mapped(*arrays)

    return on_auto_axes(on_each_shard, arrays, batch_spec)


# Manual axes


def varying_axes(tree: object) -> frozenset[Hashable]:
    """Return the Manual axes along which any array, or `ShapeDtypeStruct`, in the tree may vary."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()

    axes: set[Hashable] = set()
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array):
            manual_type = jax.typeof(leaf).manual_axis_type
        elif isinstance(leaf, jax.ShapeDtypeStruct):
            manual_type = leaf.manual_axis_type
        else:
            continue
        if manual_type is not None:
            axes.update(manual_type.varying)
    return frozenset(axes)


def may_differ_by_device(tree: object) -> bool:
    """Return whether the arrays are inside `shard_map` or `pmap`, and not known to be alike."""
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    if not manual_axes:
        return False

    # A device's index certainly varies. If its type does not say so, then JAX is not tracking
    # variation here (as with `check_vma=False`), and no type can be trusted.
    variation_is_tracked = bool(varying_axes(jax.lax.axis_index(manual_axes)))
    if not variation_is_tracked:
        return True
    return bool(varying_axes(tree))


def varying(tree: T, axes: frozenset[Hashable]) -> T:
    """Return the same values, with types that let them vary along these axes. No data moves."""
    if not axes:
        return tree

    def cast(leaf: Array) -> Array:
        missing_axes = tuple(axes - varying_axes(leaf))
        return jax.lax.pcast(leaf, missing_axes, to="varying")

    return jax.tree.map(cast, tree)


def varying_like(tree: T, others: object) -> T:
    """Return the same values, with types that let them vary along every axis that `others` do.

    Use this on constants that stand in for values computed from `others`, as at a loop's start.
    """
    return varying(tree, varying_axes(others))


def varying_alike(tree: T, is_fixed: Callable[[object], bool]) -> T:
    """Return the tree with each JAX array cast to vary along every axis that any of them does.

    Nodes for which `is_fixed` is true are left as they are.

    JAX would otherwise cast the arrays where they first meet, which may be inside a branch. The
    derivative of a cast is a sum over devices, and that would wait for ever in a branch that only
    some of the devices take.
    """
    axes = varying_axes(tree)

    def cast(node: object) -> object:
        return varying(node, axes) if isinstance(node, jax.Array) else node

    return jax.tree.map(cast, tree, is_leaf=is_fixed)
