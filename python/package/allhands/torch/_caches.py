"""Makes PyTorch forget the ranks, sizes and groups that it has cached.

PyTorch assumes that a process keeps its rank for life, but a regrouping may change it. A module that
the program has not imported has cached nothing, so we never import one just to reset it.
"""

import gc
import sys
from collections.abc import Iterator
from typing import TypeVar

import torch
import torch.compiler.config
from torch.distributed.device_mesh import DeviceMesh

Instance = TypeVar("Instance")

# PyTorch fills each of these variables on first use, mostly by a collective. A newcomer will make that
# collective, so the survivors must make it again too.
_SET_ON_FIRST_USE = {
    "torch._dynamo.distributed": ["_COMPILE_PG", "_COMPILE_SYNC_PG", "_GUARD_PG"],
    "torch._inductor.distributed_autotune": ["_AUTOTUNE_PG"],
    "torch.distributed.checkpoint._async_process_executor": ["_CHECKPOINT_PROCESS"],
    "torch.distributed.tensor._random": ["_rng_tracker"],
}
_TAG = "/allhands:"


def forget_old_ranks() -> None:
    _retire_meshes()
    for name, variables in _SET_ON_FIRST_USE.items():
        if module := sys.modules.get(name):
            vars(module).update(dict.fromkeys(variables))
    if planners := sys.modules.get("torch.distributed.checkpoint.planner"):
        # With `enable_plan_caching`, ranks leave out what they think that rank 0 already knows.
        for name, plans in vars(planners.SavePlanner).items():
            if name.startswith("_cached_") and isinstance(plans, dict):
                plans.clear()
    if "torch._dynamo" in sys.modules:
        # Compiled code has the results of `get_rank` and `get_world_size` as unguarded constants.
        torch.compiler.reset()


def separate_compiled_graphs(group_id: int, rank: int) -> None:
    """Keeps this rank from loading graphs that were compiled for another group.

    A graph of DTensors holds a rank and the names of groups, but its key in the cache on disk does not.
    """
    users_tag = torch.compiler.config.cache_key_tag.partition(_TAG)[0]
    torch.compiler.config.cache_key_tag = f"{users_tag}{_TAG}{group_id}:{rank}"


def instances(kind: type[Instance]) -> Iterator[Instance]:
    """Every object of that class in this process."""
    # The collector does not list frozen objects.
    gc.unfreeze()
    # Every object refers to its class, and finding those references is much quicker than a loop over all objects.
    referrers = gc.get_referrers(*_with_subclasses(kind))
    # `isinstance` would run the code of proxy objects.
    return (it for it in referrers if issubclass(type(it), kind))


def _with_subclasses(kind: type[object]) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


def _retire_meshes() -> None:
    """Makes every existing mesh unequal to the meshes that will be made, and lets go of its groups.

    Meshes of the same shape are equal whichever rank this process has in them, so DTensor's caches
    would answer for a new mesh with an old mesh's coordinates. Some of those caches belong to other
    threads, where we could not empty them. `_thread_id` is how PyTorch itself tells apart the meshes
    of several ranks in one process.
    """
    meshes = [it for it in instances(DeviceMesh) if hasattr(it, "_thread_id")]
    unused = min([0, *(it._thread_id or 0 for it in meshes)]) - 1
    for mesh in meshes:
        mesh._thread_id = mesh._thread_id or unused
        # DTensor's caches keep a mesh for ever, so the mesh must not keep old groups' sockets and threads.
        getattr(mesh, "_pg_registry", {}).clear()
