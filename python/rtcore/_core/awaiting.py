"""`await` on device work: one file descriptor for each event loop, which any thread can write to."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Generator, Hashable
from contextvars import Context
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from rtcore import _shortage
from rtcore._native import _base
from rtcore._native._base import Operation, SharedWait, Wakeup, WakeupQueue

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

    from rtcore._native._rt import WaitPoint

Awaited = TypeVar("Awaited")


class _LoopState(NamedTuple):
    loop: weakref.ref[AbstractEventLoop]
    wakeups: WakeupQueue
    watches: dict[Hashable, SharedWait]


_loops: dict[int, _LoopState] = {}
_spare_queues: list[WakeupQueue] = []
_lock = threading.RLock()  # a signal handler may run a loop of its own


def _forget_after_fork() -> None:
    """A child that read the parent's descriptors would take its wake-ups."""
    global _lock
    _lock = threading.RLock()
    _loops.clear()
    _spare_queues.clear()


os.register_at_fork(after_in_child=_forget_after_fork)


def _register_loop(loop: AbstractEventLoop) -> _LoopState:
    with _lock:
        for key, state in dict(_loops).items():
            earlier = state.loop()
            if (earlier is None or earlier.is_closed()) and _loops.pop(key, None) is not None:
                _spare_queues.append(state.wakeups)
        if not _spare_queues:
            _shortage.require("This event loop cannot be woken", descriptors=1)
        wakeups = _spare_queues.pop() if _spare_queues else WakeupQueue()
        # In a context of its own, or the loop would keep the first waiter's current stream alive.
        Context().run(loop.add_reader, wakeups.fd, wakeups.deliver)
        state = _loops[id(loop)] = _LoopState(weakref.ref(loop), wakeups, {})
    return state


def _new_future() -> tuple[_LoopState, Future[int]]:
    import asyncio

    loop = asyncio.get_running_loop()
    state = _loops.get(id(loop))
    if state is None or state.loop() is not loop:
        state = _register_loop(loop)
    return state, loop.create_future()


def expect() -> tuple[Wakeup, Future[int]]:
    """A wakeup that any thread can send, and the future of the running loop that gets its status."""
    state, future = _new_future()
    return Wakeup(state.wakeups, future), future


def _wait(target: Awaited, points_of: Callable[[Awaited], list[WaitPoint]]) -> Generator[Any, None, None]:
    wait_points = points_of(target)
    for wait_point in wait_points:
        while wait_point.pending:
            (_, wakeups, watches), future = _new_future()
            point = wait_point.point(watches)
            watch = watches.get(point)
            if watch is None:
                watch = SharedWait(watches, point)
                wait_point.watch(Wakeup(wakeups, watch))
                watches[point] = watch
            watch.futures[future] = None
            try:
                wait_point.arrive((yield from future.__await__()))
            finally:
                del watch.futures[future]
    for wait_point in wait_points:
        wait_point.report()


def wait_for(
    name: str, target: Awaited, points_of: Callable[[Awaited], list[WaitPoint]]
) -> Generator[Any, None, None]:
    """The body of an `__await__`."""
    if _base.is_observed():
        return Operation("await", name, lambda: _wait(target, points_of), subjects=(target,)).perform()
    return _wait(target, points_of)
