"""Spreading a batch over every visible device, on one host or several."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from fas_jax.aperture import Aperture


def _mesh() -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(jax.devices()), ("batch",))


def map_batch(function: Callable[[Any, Any], Any], shared: Any, batch: Any) -> Any:
    """Under `jit`: `function(shared, sample)` for each sample of `batch`, with the results on every device."""
    mapped = jax.vmap(function, (None, 0))
    devices, count = jax.device_count(), len(jax.tree.leaves(batch)[0])
    if devices == 1:
        return mapped(shared, batch)
    padded = jax.tree.map(lambda leaf: jnp.asarray(leaf)[np.arange(count + -count % devices) % count], batch)
    whole, split = PartitionSpec(), PartitionSpec("batch")
    results = jax.shard_map(mapped, mesh=_mesh(), in_specs=(whole, split), out_specs=split, check_vma=False)(
        shared, padded
    )
    results = jax.lax.with_sharding_constraint(results, NamedSharding(_mesh(), whole))
    return jax.tree.map(lambda leaf: leaf[:count], results)


def is_leader() -> bool:
    """Whether this is the one process that prints and writes files."""
    return jax.process_index() == 0


def batch_size(aperture: Aperture) -> int:
    """Samples in one compiled call: few enough that each device's share stays in its caches."""
    per_device = max(8192 // aperture.ports, 1) * (1 if jax.default_backend() == "cpu" else 64)
    return min(per_device, 2048) * jax.device_count()


def batches(first: int, count: int, size: int) -> Iterator[np.ndarray]:
    """Sample numbers in arrays of one `size`, so that one compilation serves all. The last runs past `count`."""
    return (np.arange(start, start + size) for start in range(first, count, size))
