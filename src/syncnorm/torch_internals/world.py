"""Make `torch.distributed` answer for a simulated world, on chosen threads only.

PyTorch keeps its default group in one global object, and has no hook for the calls of a group. So
both are temporarily replaced by proxies that dispatch on the calling thread. Replacing the
functions of `torch.distributed` would miss code that has imported them by name.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch.distributed as dist

# PyTorch's own object, read before any simulation replaces it.
_REAL_WORLD: Any = dist.distributed_c10d._world if dist.is_available() else None


class SimulatedRank(Protocol):
    """One thread's rank in the simulated world."""

    backend: str
    world_size: int

    def method(self, name: str, of_subgroup: bool) -> Callable[..., Any]:
        """What to call in place of the method of `ProcessGroup` that has this name."""


class _ThisThread(threading.local):
    rank: SimulatedRank | None = None
    tables: dict[str, Any]  # the attributes of PyTorch's world object, as this thread sees them


_this_thread = _ThisThread()


@contextlib.contextmanager
def allow_simulation() -> Iterator[None]:
    """In this block, threads may call `join_simulation`. All other threads notice no change."""
    with contextlib.ExitStack() as undo:
        if dist.is_available():
            undo.callback(setattr, dist.distributed_c10d, "_world", _REAL_WORLD)
            dist.distributed_c10d._world = _WorldOfThread()  # type: ignore[assignment]
            for name, method in list(vars(dist.ProcessGroup).items()):
                if type(method).__name__ == "instancemethod" and not _is_pybind_internal(name):
                    undo.callback(setattr, dist.ProcessGroup, name, method)
                    setattr(dist.ProcessGroup, name, _redirect_method(name, method))
            # Functional collectives read the name, which a group without a backend lacks.
            original = vars(dist.ProcessGroup)["group_name"]
            undo.callback(setattr, dist.ProcessGroup, "group_name", original)
            dist.ProcessGroup.group_name = property(  # type: ignore[method-assign, assignment, unused-ignore]
                lambda group: "simulated" if _this_thread.rank else original.fget(group)
            )
        yield


def join_simulation(rank: SimulatedRank) -> None:
    """For the rest of this thread's life, every process group stands for the simulated world."""
    if not dist.is_available():
        return
    default = dist.ProcessGroup(0, 1)  # type: ignore[call-arg, arg-type, unused-ignore]
    # The code under test may hold a group of the real job, if only as a default argument.
    groups = [default, *_REAL_WORLD.pg_group_ranks]
    _this_thread.tables = {
        "default_pg": default,
        "_default_pg": default,
        "pg_group_ranks": {group: {r: r for r in range(rank.world_size)} for group in groups},
        "pg_map": dict.fromkeys(groups, (rank.backend, None)),
        "pg_names": dict.fromkeys(groups, "simulated"),
        "pg_coalesce_state": {},
    }
    _this_thread.rank = rank


class _WorldOfThread:
    def __getattr__(self, name: str) -> Any:
        if _this_thread.rank is None:
            return getattr(_REAL_WORLD, name)
        if name not in _this_thread.tables:
            _this_thread.rank.method("new_group", False)  # this raises; only `new_group` needs more
        return _this_thread.tables[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if _this_thread.rank is None:
            setattr(_REAL_WORLD, name, value)
        else:
            _this_thread.tables[name] = value


def _is_pybind_internal(name: str) -> bool:
    return name.startswith(("__", "_pybind"))


def _redirect_method(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def method(group: dist.ProcessGroup, *arguments: Any, **options: Any) -> Any:
        if _this_thread.rank is None:
            return original(group, *arguments, **options)
        world = _REAL_WORLD
        members = world.pg_group_ranks.get(group)
        of_subgroup = bool(members) and len(members) < len(world.pg_group_ranks[world.default_pg])
        return _this_thread.rank.method(name, of_subgroup)(*arguments, **options)

    return method
