"""The compiled part of `Pipeline`."""

include "request.pxi"
include "scheduler.pxi"
