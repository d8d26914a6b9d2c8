"""The interop layer: other libraries' arrays and streams."""

include "foreign.pxi"
include "dlpack.pxi"
