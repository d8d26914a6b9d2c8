"""`await` on device work: one file descriptor for each event loop, and no thread or polling."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Generator
from contextvars import Context
from typing import TYPE_CHECKING, Any, TypeVar

from rtcore import _observing
from rtcore._signal import Mailbox, Signal

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

    from rtcore._milestone import Milestone

Awaited = TypeVar("Awaited")

_mailboxes: dict[int, tuple[weakref.ref[AbstractEventLoop], Mailbox]] = {}
_spare_mailboxes: list[Mailbox] = []
_lock = threading.Lock()


def _open_mailbox(loop: AbstractEventLoop) -> Mailbox:
    with _lock:
        for key, (reference, mailbox) in list(_mailboxes.items()):
            earlier = reference()
            if earlier is None or earlier.is_closed():
                del _mailboxes[key]
                _spare_mailboxes.append(mailbox)
        mailbox = _spare_mailboxes.pop() if _spare_mailboxes else Mailbox()
        _mailboxes[id(loop)] = weakref.ref(loop), mailbox
    # In a context of its own, or the loop would keep the first waiter's current stream alive.
    Context().run(loop.add_reader, mailbox.fd, mailbox.deliver)
    return mailbox


def expect() -> tuple[Signal, Future[int]]:
    """A signal that any thread can fire, and the future of the running loop that gets its status."""
    from asyncio import get_running_loop

    loop = get_running_loop()
    known = _mailboxes.get(id(loop))
    mailbox = known[1] if known is not None and known[0]() is loop else _open_mailbox(loop)
    future = loop.create_future()
    return Signal(mailbox, future), future


def _reach(
    target: Awaited, milestones_of: Callable[[Awaited], list[Milestone]]
) -> Generator[Any, None, None]:
    milestones = milestones_of(target)
    for milestone in milestones:
        if milestone.pending:
            signal, future = expect()
            milestone.watch(signal)
            milestone.arrive((yield from future.__await__()))
    for milestone in milestones:
        milestone.report()


def wait_for(
    name: str, target: Awaited, milestones_of: Callable[[Awaited], list[Milestone]]
) -> Generator[Any, None, None]:
    """The body of an `__await__`."""
    if _observing.is_observed():
        return _observing.observe(name, target, (), {}, lambda: _reach(target, milestones_of))
    return _reach(target, milestones_of)
