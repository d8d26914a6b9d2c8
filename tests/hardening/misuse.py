"""Finds every public call by introspection, and makes it with each bad value in each place."""

import asyncio
import contextlib
import copy
import faulthandler
import functools
import inspect
import math
import numbers
import os
import pickle
import sys
import threading
import types
from collections import Counter

from hardening.specimens import is_required, parameters_of, public

import rtcore as rt
from conformance.support import PATIENCE

# Whatever the input, these mean that the code went wrong, and not that it refused.
ACCIDENTS = (SystemError, NameError, AssertionError, RecursionError, ReferenceError, StopIteration)
RAW = {"ptr", "handle", "handle_or_object"}
# A large number is a fair request here, and would be carried out.
LABORIOUS = {"Device.zeros.shape": 2**32, "Stream.parallel.parallelism": 2**31, "parallelism": math.inf}
LEFT_TO_PYTHON = {*dir(object), "__weakref__", "__dict__", "__class_getitem__", "__post_init__", "__del__"}


def members_of(cls):
    inherited = {*LEFT_TO_PYTHON, *(dir(BaseException) if issubclass(cls, BaseException) else ())}
    for name in dir(cls):
        member = inspect.getattr_static(cls, name, None)
        special = name.startswith("__") and (callable(member) or inspect.isdatadescriptor(member))
        if name not in inherited and (special or not name.startswith("_")):
            yield name


def is_fair_to_try(call, parameter, value):
    if not isinstance(value, numbers.Integral):
        return True
    if parameter in RAW:
        return not 4096 <= value < 2**64
    return not 4096 <= value <= LABORIOUS.get(f"{call}.{parameter}", LABORIOUS.get(parameter, 0))


def is_stray(error):
    """Whether it is an accident. A plain Python class whose __init__ never ran may miss its own fields."""
    if not isinstance(error, AttributeError):
        return isinstance(error, ACCIDENTS)
    if "has no attribute" not in str(error):
        return False
    owner = type(error.obj)
    is_plain = all(base is object or _is_written_in_python(base) for base in owner.__mro__)
    is_ours = any(base.__module__.startswith("rtcore") for base in owner.__mro__)
    slots = {slot for base in owner.__mro__ for slot in getattr(base, "__slots__", ())} - {"__weakref__"}
    unset = not getattr(error.obj, "__dict__", None) and not any(hasattr(error.obj, slot) for slot in slots)
    return not (is_plain and is_ours and unset and not isinstance(error.obj, rt.Dispatcher))


def _is_written_in_python(cls):
    return not cls.__flags__ & (1 << 8)  # Py_TPFLAGS_IMMUTABLETYPE


class Misuser:
    """`findings` has the first accident of each call. The file `attempt` says what a crash or hang was in."""

    def __init__(self, specimens, values):
        self.specimens, self.values = specimens, values
        self.findings = {}
        self.counts = Counter()
        self._diary = os.open("attempt", os.O_WRONLY | os.O_CREAT)
        self._loop = asyncio.new_event_loop()
        self._call = ""
        sys.unraisablehook = lambda unraisable: self._note("a finalizer", unraisable.exc_value)
        threading.excepthook = lambda uncaught: self._note("a thread", uncaught.exc_value)

    def try_module(self, module):
        for each in public(module).values():
            self.try_call(each.__name__, lambda each=each: each, thoroughly=True)
            if inspect.isclass(each):
                self.try_class(each)
        self._loop.close()
        faulthandler.cancel_dump_traceback_later()

    def try_class(self, cls):
        for state, make in self.specimens.in_each_state(cls).items():
            for name in members_of(cls):
                call = f"{cls.__name__}.{name}"
                if callable(getattr(cls, name)):
                    bound = functools.partial(lambda make, name: getattr(make(), name), make, name)
                    self.try_call(call, bound, state, thoroughly=state == "whole")
                else:
                    self.try_attribute(call, make(), name, state)
            self._call = cls.__name__
            for use in (repr, str, hash, bool, copy.copy, copy.deepcopy, _through_pickle, _enter):
                self.attempt(f"{use.__name__} of one that is {state}", use, make())
            if cls.__init__ is not object.__init__:
                self.try_call(
                    cls.__name__, lambda make=make: make().__init__, f"{state}, again", described=cls
                )

    def try_attribute(self, call, specimen, name, state):
        self._call = call
        self.counts["attributes"] += state == "whole"
        self.attempt(f"read, {state}", getattr, specimen, name)
        if not inspect.isdatadescriptor(inspect.getattr_static(type(specimen), name)):
            return
        before = None
        with contextlib.suppress(Exception):
            before = getattr(specimen, name)
        for label, value in self.values.items():
            if self.attempt(f"set to {label}, {state}", setattr, specimen, name, value) is None:
                self.attempt(f"repr after it is set to {label}, {state}", repr, specimen)
                self.attempt(f"restored, {state}", setattr, specimen, name, before)
        self.attempt(f"deleted, {state}", delattr, specimen, name)

    def try_call(self, call, get, state="", *, thoroughly=False, described=None):
        """Calls `get()` with good arguments, and if `thoroughly` with each bad value in each place."""
        self._call = call
        _end_if_stuck()
        function = get()
        parameters = parameters_of(call, described or function)
        positional, named = self._good_arguments(call, parameters)
        error = self.attempt(f"good arguments, {state}", function, *positional.values(), **named)
        self._tidy(function)
        if not thoroughly:
            return
        self.counts["calls"] += 1
        self.counts["calls that took good arguments"] += error is None
        places = [*positional, *named, *(each.name for each in parameters if each.default is not each.empty)]
        for place in dict.fromkeys(places):
            _end_if_stuck()
            function = get()
            positional, named = self._good_arguments(call, parameters)
            if any(each.name == place and each.kind is each.POSITIONAL_ONLY for each in parameters):
                positional.setdefault(place)
            for label, value in self.values.items():
                if is_fair_to_try(call, place, value):
                    (positional if place in positional else named)[place] = value
                    self.attempt(f"{place}={label}", function, *positional.values(), **named)
                    self._tidy(function)

    def attempt(self, what, function, /, *args, **options):
        """Returns the exception, if any."""
        self.counts["attempts"] += 1
        os.pwrite(self._diary, f"{self._call}: {what}".ljust(200).encode(), 0)
        try:
            self._use(function(*args, **options))
        except Exception as error:
            if is_stray(error):
                self._note(what, error)
            return error.with_traceback(None)
        return None

    def _good_arguments(self, call, parameters):
        positional, named = {}, {}
        more, options = self.specimens.extras(call)
        for each in parameters:
            if is_required(each):
                value = self.specimens.argument(call, each.name)
                (named if each.kind is each.KEYWORD_ONLY else positional)[each.name] = value
            elif each.kind is each.VAR_POSITIONAL:
                positional |= {f"{each.name}[{index}]": value for index, value in enumerate(more or [None])}
        return positional, named | options

    def _use(self, result):
        """A lazy result has checked nothing yet."""
        if isinstance(result, contextlib.ContextDecorator):
            _enter(result)
        elif isinstance(result, types.CoroutineType):
            self._loop.run_until_complete(result)
        elif self._call.endswith("__await__") and result is not None:
            self._loop.run_until_complete(_wait(result))
        elif type(result).__module__.startswith("rtcore"):
            repr(result)

    def _tidy(self, function):
        """Undoes what a call that succeeded may have left open, and runs what it queued."""
        owner = getattr(function, "__self__", None)
        with contextlib.suppress(Exception):
            if function.__name__ == "activate":
                owner.deactivate()
            elif function.__name__ == "__enter__":
                owner.__exit__(None, None, None)
            elif isinstance(owner, rt.Stream):
                owner.end_capture() if owner.capturing else owner.synchronize()

    def _note(self, what, error):
        self.findings.setdefault((self._call, str(error)[-30:]), f"{self._call}: {what}: {error!r}")


def _through_pickle(specimen):
    return pickle.loads(pickle.dumps(specimen))


def _enter(specimen):
    with specimen:
        pass


async def _wait(steps):
    await type("Awaitable", (), {"__await__": lambda _: steps})()


def _end_if_stuck():
    faulthandler.dump_traceback_later(4 * PATIENCE, exit=True, file=sys.__stderr__)
