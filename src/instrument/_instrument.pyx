"""What the tracer, the race checker and the harness need of the core."""

include "introspection.pxi"
include "gate.pxi"
