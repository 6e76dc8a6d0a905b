"""What a caller's mesh adds to the types of arrays, dealt with where a program begins.

On an Explicit axis, each operation must say how its result is sharded. So programs run with such
axes turned to Auto, where XLA decides. Inside `shard_map` the axes are Manual, and a type says
along which of them a value varies. There, all the arguments of a program are made to vary alike.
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


def _arrays(tree: object) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def mesh_of(tree: object) -> AbstractMesh:
    """The mesh in force, or else that of the arrays. It is empty if there is neither."""
    current = jax.sharding.get_abstract_mesh()
    of_arrays = (jax.typeof(array).sharding.mesh for array in _arrays(tree))
    return next((mesh for mesh in (current, *of_arrays) if not mesh.empty), current)


def _split(array: Array) -> tuple[Hashable, ...]:
    """For each axis of the array, None or the Explicit axis or axes that it is sharded over."""
    return tuple(jax.typeof(array).sharding.spec)


def first_axis_split(array: Array) -> Axes:
    return tuple(jax.tree.leaves(_split(array)[0]))


def on_explicit_mesh(array: jax.Array) -> jax.Array:
    """A traced float with the Explicit mesh in force in its type. XLA drops the product.

    JAX cannot turn a cotangent back from Auto axes to a type that has no mesh, which the tangent
    of an unsharded array may have even if the array does not.
    """
    if not (jax.sharding.get_abstract_mesh().explicit_axes and is_traced(array)):
        return array
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return 1 * array if is_float and not any(_split(array)) else array


def _by_arrays(
    function: Callable[[A], T], arguments: A
) -> tuple[Callable[..., T], list[jax.Array]]:
    """As a function of the JAX arrays alone, and those arrays. The other leaves are static."""
    leaves, structure = jax.tree.flatten(arguments)

    def of_arrays(*arrays: jax.Array) -> T:
        given = iter(arrays)
        merged = [next(given) if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
        return function(jax.tree.unflatten(structure, merged))

    return of_arrays, _arrays(leaves)


def on_auto_axes(function: Callable[[A], T], arguments: A, result: PartitionSpec) -> T:
    """`function(arguments)` under `jit`, with Explicit axes turned to Auto until the result."""
    mesh = mesh_of(arguments)
    if not mesh.explicit_axes:
        return function(arguments)
    of_arrays, arrays = _by_arrays(function, arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        turned = jax.sharding.auto_axes(of_arrays, axes=mesh.explicit_axes, out_sharding=result)
        return turned(*map(on_explicit_mesh, arrays))


def in_shares(function: Callable[[A], T], arguments: A, batch: Array) -> T:
    """`on_auto_axes`, where the first axes of the result follow that of `batch`, an argument.

    If the batch is sharded, each device works on its own share. Where rows may be sharded too, XLA
    is left to decide, since it rejects the derivative of one `shard_map` inside another.
    """
    axes = first_axis_split(batch)
    of_arrays, arrays = _by_arrays(function, arguments)
    others_split = any(any(_split(array)) for array in arrays if array is not batch)
    if not axes or others_split or mesh_of(batch).auto_axes:
        return on_auto_axes(function, arguments, PartitionSpec())
    shared_out = PartitionSpec(axes)
    specs = tuple(shared_out if array is batch else PartitionSpec() for array in arrays)

    def on_each_share(arrays: list[jax.Array]) -> T:
        mapped = jax.shard_map(
            of_arrays, in_specs=specs, out_specs=shared_out, axis_names=frozenset(axes)
        )
        return mapped(*arrays)

    return on_auto_axes(on_each_share, arrays, shared_out)


def replicated(array: Array) -> jax.Array:
    """Whole on each device, if it is sharded over Explicit axes."""
    if not any(_split(array)):
        return jnp.asarray(array)
    mesh = jax.typeof(array).sharding.mesh
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec()))


def varying_axes(tree: object) -> frozenset[Hashable]:
    """The Manual axes along which any of these arrays, or of these shapes, may vary."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    shapes = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.ShapeDtypeStruct)]
    types = [each.manual_axis_type for each in (*shapes, *map(jax.typeof, _arrays(tree)))]
    return frozenset(axis for each in types if each is not None for axis in each.varying)


def may_differ_by_device(tree: object) -> bool:
    """Whether these arrays lie inside `shard_map` or `pmap`, and no type says they are alike."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if not axes:
        return False
    types_are_kept = bool(varying_axes(jax.lax.axis_index(axes)))
    return not types_are_kept or bool(varying_axes(tree))


def varying(tree: T, axes: frozenset[Hashable]) -> T:
    """The same values, with types that let them vary along these axes. It moves no data."""
    if not axes:
        return tree

    def cast(leaf: Array) -> Array:
        return jax.lax.pcast(leaf, tuple(axes - varying_axes(leaf)), to="varying")

    return jax.tree.map(cast, tree)


def varying_like(tree: T, others: object) -> T:
    """For constants that stand in for values computed from `others`, as in a loop's first turn."""
    return varying(tree, varying_axes(others))


def varying_alike(tree: T, is_fixed: Callable[[object], bool]) -> T:
    """With each JAX array varying along all the axes that any does, but for those in fixed nodes.

    JAX would otherwise cast them where they meet. The derivative of a cast is a sum over devices,
    which would wait for ever in a branch that only some of them take.
    """
    axes = varying_axes(tree)
    return jax.tree.map(
        lambda a: varying(a, axes) if isinstance(a, jax.Array) else a, tree, is_leaf=is_fixed
    )
