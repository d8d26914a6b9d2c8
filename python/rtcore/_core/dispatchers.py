"""Where a CPU stream's work runs."""

from __future__ import annotations

import _thread
import operator
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from rtcore._errors import ClosedError

if TYPE_CHECKING:
    from queue import SimpleQueue

    _Outcome = SimpleQueue[BaseException | None]

MAX_THREADS = 4096


def _checked_threads(threads: int) -> int:
    if isinstance(threads, bool) or not hasattr(threads, "__index__"):
        raise TypeError(f"threads must be an integer, not {type(threads).__name__}")
    if not 1 <= threads <= MAX_THREADS:
        raise ValueError(f"threads must be 1 to {MAX_THREADS}, not {threads}")
    return operator.index(threads)


class Dispatcher:
    """Subclass this to run a CPU stream's work on threads of your own.

    For each operation, the stream calls `dispatch` or `dispatch_parallel` and then `sync`, from a thread of
    its own, and goes on once every task has run. So the dispatcher need keep no order.
    """

    __module__ = "rtcore"

    threads: int = 1  # every thread_id is below it

    def dispatch(self, task: Callable[[], object]) -> None:
        """Runs `task()`, now or later, on any thread."""
        raise NotImplementedError(f"{type(self).__name__} must define dispatch(task)")

    def dispatch_parallel(self, task: Callable[[int, int], object], parallelism: int) -> None:
        """Runs `task(index, thread_id)` for each index below `parallelism`; by default in one `dispatch`."""

        def run_all() -> None:
            for index in range(parallelism):
                task(index, 0)

        self.dispatch(run_all)

    def sync(self) -> None:
        """Waits for what was dispatched."""

    def __repr__(self) -> str:
        return f"<{type(self).__module__}.{type(self).__qualname__} with {self.threads} thread(s)>"


class InlineDispatcher(Dispatcher):
    """Runs work at once, inside the call that queues it."""

    __module__ = "rtcore"

    def dispatch(self, task: Callable[[], object]) -> None:
        task()


class _Workers:
    """Python threads, which end when this is dropped.

    A signal handler can leave a ThreadPoolExecutor with a lock held or a thread half started, and deadlocks
    if it calls one. This has no lock.
    """

    def __init__(self) -> None:
        from queue import SimpleQueue

        self._new_queue = SimpleQueue
        self._tasks: SimpleQueue[Any] = SimpleQueue()
        self._end = weakref.ref(self, self._tasks.put)
        self._started = 0

    def submit(self, task: Callable[[], object], threads: int) -> _Outcome:
        if self._started < threads:
            _thread.start_new_thread(_work, (self._tasks, self._end))
            self._started += 1
        outcome: _Outcome = self._new_queue()
        self._tasks.put((task, outcome))
        return outcome


def _work(tasks: SimpleQueue[Any], end: object) -> None:
    while (entry := tasks.get()) is not end:
        try:
            entry[0]()
        except BaseException as error:
            entry[1].put(error)
        else:
            entry[1].put(None)
        del entry
    tasks.put(end)


class ThreadDispatcher(Dispatcher):
    """Runs work on native threads, by default one for each core that this process may use.

    A stream's own thread is thread 0, and the others are shared by the streams that use this dispatcher.
    Streams call no Python for it, unless a subclass overrides a method.
    """

    __module__ = "rtcore"

    _pool: object | None
    # These serve the methods below, which are for subclasses and direct calls.
    _workers: _Workers | None
    _unsynced: list[_Outcome]

    def __new__(cls, *arguments: object, **options: object) -> Self:
        dispatcher = super().__new__(cls)
        dispatcher._unsynced = []
        dispatcher._workers = dispatcher._pool = None
        return dispatcher

    def __init__(self, threads: int | None = None) -> None:
        from rtcore._native import _cpu

        self.threads = len(os.sched_getaffinity(0)) if threads is None else _checked_threads(threads)
        self._pool, self._workers = _cpu.thread_pool(self.threads), _Workers()

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._pool is None

    def close(self) -> None:
        """Lets go of the threads, which end once no stream uses them."""
        self._pool = self._workers = None

    def dispatch(self, task: Callable[[], object]) -> None:
        workers = self._workers
        if workers is None:
            task()  # streams outlive their dispatcher's threads
            return
        outcome = workers.submit(task, self.threads)
        self._unsynced.append(outcome)

    def dispatch_parallel(self, task: Callable[[int, int], object], parallelism: int) -> None:
        indices = iter(range(parallelism))

        def make_worker(thread_id: int) -> Callable[[], None]:
            def run() -> None:
                for index in indices:
                    task(index, thread_id)

            return run

        for thread_id in range(min(self.threads, parallelism)):
            ThreadDispatcher.dispatch(self, make_worker(thread_id))

    def sync(self) -> None:
        unsynced, self._unsynced = self._unsynced, []
        for error in [outcome.get() for outcome in unsynced]:
            if error is not None:
                raise error


def executor_for(dispatcher: Dispatcher) -> object:
    """What runs a stream's work: a native pool, None for itself, or a Python dispatcher's thread count."""
    if not isinstance(dispatcher, Dispatcher):
        raise TypeError(f"dispatcher must be an rt.Dispatcher, not {type(dispatcher).__name__}")
    if isinstance(dispatcher, ThreadDispatcher):
        if dispatcher.closed:
            raise ClosedError("The dispatcher is closed, or ThreadDispatcher.__init__ never ran on it.")
        if _inherits_all(dispatcher, ThreadDispatcher):
            return dispatcher._pool
    if _inherits_all(dispatcher, InlineDispatcher):
        return None
    if getattr(dispatcher.dispatch, "__func__", None) is Dispatcher.dispatch:
        raise TypeError(f"{type(dispatcher).__name__} must define dispatch(task)")
    return _checked_threads(dispatcher.threads)


def _inherits_all(dispatcher: Dispatcher, base: type[Dispatcher]) -> bool:
    return all(
        getattr(getattr(dispatcher, method), "__func__", None) is getattr(base, method)
        for method in ("dispatch", "dispatch_parallel", "sync")
    )
