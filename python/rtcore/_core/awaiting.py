"""`await` on device work: one file descriptor for each event loop, and no thread or polling."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Generator, Hashable
from contextvars import Context
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from rtcore._native import _base
from rtcore._native._base import SharedWait, Wakeup, WakeupQueue

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

    from rtcore._native._rt import WaitPoint

Awaited = TypeVar("Awaited")


class _Inbox(NamedTuple):
    loop: weakref.ref[AbstractEventLoop]
    wakeups: WakeupQueue
    watches: dict[Hashable, SharedWait]


_inboxes: dict[int, _Inbox] = {}
_spare_queues: list[WakeupQueue] = []
_lock = threading.RLock()  # a signal handler may run a loop of its own


def _forget_after_fork() -> None:
    """A child that read the parent's descriptors would take its wake-ups."""
    global _lock
    _lock = threading.RLock()
    _inboxes.clear()
    _spare_queues.clear()


os.register_at_fork(after_in_child=_forget_after_fork)


def _open_inbox(loop: AbstractEventLoop) -> _Inbox:
    with _lock:
        for key, inbox in list(_inboxes.items()):
            earlier = inbox.loop()
            if (earlier is None or earlier.is_closed()) and _inboxes.pop(key, None) is not None:
                _spare_queues.append(inbox.wakeups)
        wakeups = _spare_queues.pop() if _spare_queues else WakeupQueue()
        # In a context of its own, or the loop would keep the first waiter's current stream alive.
        Context().run(loop.add_reader, wakeups.fd, wakeups.deliver)
        inbox = _inboxes[id(loop)] = _Inbox(weakref.ref(loop), wakeups, {})
    return inbox


def _new_future() -> tuple[_Inbox, Future[int]]:
    import asyncio

    loop = asyncio.get_running_loop()
    inbox = _inboxes.get(id(loop))
    if inbox is None or inbox.loop() is not loop:
        inbox = _open_inbox(loop)
    return inbox, loop.create_future()


def expect() -> tuple[Wakeup, Future[int]]:
    """A signal that any thread can fire, and the future of the running loop that gets its status."""
    inbox, future = _new_future()
    return Wakeup(inbox.wakeups, future), future


def _reach(target: Awaited, points_of: Callable[[Awaited], list[WaitPoint]]) -> Generator[Any, None, None]:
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
        return _base.observe(name, target, (), {}, lambda: _reach(target, points_of))
    return _reach(target, points_of)
