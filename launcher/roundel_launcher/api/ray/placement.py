"""Starts the actors of a fixed job in a placement group."""

import contextlib
import time
from dataclasses import dataclass

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from roundel_launcher.backends.ray import node
from roundel_launcher.backends.ray.actor import ActorFacts
from roundel_launcher.backends.tls import Credentials
from roundel_launcher.common.text import counted


@dataclass(frozen=True)
class Placement:
    ranks: int
    # If set, the ranks are spread evenly over that many nodes. Otherwise they are packed.
    hosts: int | None
    resources: node.Resources
    may_use_current_group: bool
    timeout: float


def start_actors(
    placement: Placement, credentials: Credentials, cleanup: contextlib.ExitStack
) -> list[tuple[node.Actor, ActorFacts]]:
    """`cleanup` kills them, and removes a placement group that was made for them."""
    deadline = time.monotonic() + placement.timeout
    per_bundle = placement.ranks // placement.hosts if placement.hosts else 1
    may_inherit = placement.may_use_current_group and not placement.hosts
    group = ray.util.get_current_placement_group() if may_inherit else None
    if is_own := group is None:
        bundles = [placement.resources.bundle(per_bundle)] * (placement.ranks // per_bundle)
        group = ray.util.placement_group(bundles, "STRICT_SPREAD" if placement.hosts else "PACK")
        cleanup.callback(lambda: ray.is_initialized() and ray.util.remove_placement_group(group))
        if not group.wait(placement.timeout):
            raise _no_room(placement, "the cluster", ray.available_resources())
    actors = []
    for rank in range(placement.ranks):
        strategy = PlacementGroupSchedulingStrategy(group, rank // per_bundle if is_own else -1)
        actors.append(node.start_actor(placement.resources, strategy, credentials))
        cleanup.callback(node.kill, actors[-1])
    try:
        timeout = max(0, deadline - time.monotonic())
        facts = ray.get([actor.describe.remote() for actor in actors], timeout=timeout)
    except ray.exceptions.GetTimeoutError:
        if is_own:
            raise TimeoutError(
                f"Ray did not start the job's actors in {placement.timeout:g} s "
                "(placement_group_timeout_s)"
            ) from None
        raise _no_room(placement, "the current placement group", None) from None
    return list(zip(actors, facts, strict=True))


def _no_room(placement: Placement, where: str, free: dict[str, float] | None) -> TimeoutError:
    def amounts(resources: dict[str, float]) -> str:
        return " and ".join(f"{resources.get(name, 0):g} {name}" for name in ("CPU", "GPU"))

    spread = f" on {counted(placement.hosts, 'node')}" if placement.hosts else ""
    return TimeoutError(
        f"{where} had no room for {counted(placement.ranks, 'worker')} with "
        f"{amounts(placement.resources.bundle())} each{spread} in {placement.timeout:g} s "
        f"(placement_group_timeout_s){'' if free is None else f'; {amounts(free)} are free'}"
    )
