"""Counts who holds memory, by key, subkey and semantic."""

cimport cython
from cpython.contextvars cimport get_value
from libc.stdint cimport uint64_t

from rtcore._native._base cimport DeviceCore, StreamCore, hooks

from contextvars import ContextVar

from rtcore._errors import OutOfMemoryError

cdef enum:
    # An account feeds the sums of everything, of its key and of its subkey, each also by its semantic.
    SUMS = 6

ANY = ...


cdef struct Counts:
    uint64_t current, peak, made, freed


@cython.final
@cython.no_gc
cdef class Counters:
    cdef Counts counts

    @property
    def current_bytes(self) -> int:
        return self.counts.current

    @property
    def peak_bytes(self) -> int:
        return self.counts.peak

    @property
    def allocations(self) -> int:
        return self.counts.made - self.counts.freed

    @property
    def total_allocations(self) -> int:
        return self.counts.made


@cython.final
@cython.no_gc
cdef class Account(Accounting):
    cdef tuple tallies
    cdef Tags tags
    cdef Counts* sums[SUMS]  # those of `tallies`

    cdef inline void charge(self, uint64_t nbytes) noexcept:
        cdef Counts* counts
        for counts in self.sums:
            counts.made += 1
            counts.current += nbytes
            if counts.current > counts.peak:
                counts.peak = counts.current

    cdef void credit(self, uint64_t nbytes) noexcept:
        cdef Counts* counts
        for counts in self.sums:
            counts.freed += 1
            counts.current -= nbytes


@cython.final
@cython.no_gc
cdef class NestedAccounts(Accounting):
    """For memory that passed through two trackers."""

    cdef Accounting inner, outer

    cdef void credit(self, uint64_t nbytes) noexcept:
        self.inner.credit(nbytes)
        self.outer.credit(nbytes)


@cython.final
@cython.no_gc
cdef class TagScope:
    cdef Tags tags
    cdef Account account  # of an allocation with no tags of its own
    cdef uint64_t generation


cdef TagScope new_scope(object key, object subkey):
    cdef TagScope scope = TagScope.__new__(TagScope)
    if key is None and subkey is not None:
        raise ValueError("a subkey needs a key")
    scope.tags = to_tags(None, key, subkey)
    return scope


cdef class TrackingAllocator(Allocator):
    cdef readonly Allocator upstream
    """The allocator that its memory comes from."""
    cdef readonly object _current
    cdef readonly dict _tallies  # by (key, subkey, semantic), each of which may be ANY
    cdef dict accounts
    cdef TagScope unscoped
    cdef uint64_t generation  # accounts of earlier ones may have been forgotten

    def __cinit__(self):
        self._current, self.unscoped = ContextVar("rtcore.tracking"), new_scope(None, None)
        self._tallies, self.accounts, self.generation, self.depth = {}, {}, 1, -1

    def __init__(self, upstream):
        if self.upstream is not None:
            raise TypeError("this tracker is set up already")
        self.set_upstream(upstream)
        self.upstream = upstream

    cdef Account account_of(self, object key, object subkey, object semantic):
        cdef Account account = self.accounts.get((key, subkey, semantic))
        cdef int index
        if account is None:
            account = Account.__new__(Account)
            account.tags = to_tags(semantic, key, subkey)
            account.tallies = tuple([
                self._tallies.setdefault(place + (kind,), Counters.__new__(Counters))
                for place in ((key, subkey), (key, ANY), (ANY, ANY)) for kind in (semantic, ANY)
            ])
            for index in range(SUMS):
                account.sums[index] = &(<Counters>account.tallies[index]).counts
            self.accounts[key, subkey, semantic] = account
        return account

    cdef Account account_for(self, TagScope scope, Tags tags):
        if tags is None:
            if scope.generation != self.generation:
                scope.account = self.account_of(scope.tags.key, scope.tags.subkey, None)
                scope.generation = self.generation
            return scope.account
        if tags.key is not None:
            return self.account_of(tags.key, tags.subkey, tags.semantic)
        return self.account_of(
            scope.tags.key, scope.tags.subkey if tags.subkey is None else tags.subkey, tags.semantic)

    cdef Memory obtain_builtin(
        self, DeviceCore device, uint64_t nbytes, uint64_t alignment, StreamCore stream, Tags tags,
    ):
        cdef Memory memory
        cdef NestedAccounts both
        cdef TagScope scope = <TagScope>get_value(self._current, self.unscoped)
        cdef uint64_t generation = self.generation
        cdef Account account = scope.account
        if tags is not None or scope.generation != generation:
            account = self.account_for(scope, tags)
        if self.upstream is None:
            raise TypeError(f"{type(self).__name__}.__init__ must call TrackingAllocator.__init__")
        try:
            memory = self.upstream.obtain(device, nbytes, alignment, stream, account.tags)
        except OutOfMemoryError as error:
            holders = hooks.largest_holders(self)
            if holders not in str(error):  # a tracker further down may have said the same
                error.args = (f"{error}{holders}",)
            raise
        except MemoryError as error:
            holders = hooks.largest_holders(self)
            refusal = OutOfMemoryError(f"Could not allocate {nbytes} bytes: {error!r}.{holders}")
            refusal.requested = nbytes
            raise refusal from error
        if generation != self.generation:
            account = self.account_for(scope, tags)
        account.charge(nbytes)
        if memory.accounting is None:
            memory.accounting = account
        else:
            both = NestedAccounts.__new__(NestedAccounts)
            both.inner, both.outer = memory.accounting, account
            memory.accounting = both
        return memory

    def _enter(self, key, subkey):
        return self._current.set(new_scope(key, subkey))

    def reset_peaks(self) -> None:
        """Sets each peak to what is held now, and forgets the keys that hold nothing."""
        cdef Counters tally
        self.generation += 1
        for name, tally in dict(self._tallies).items():
            tally.counts.peak = tally.counts.current
            if not tally.allocations:
                del self._tallies[name]
                self.accounts.pop(name, None)
