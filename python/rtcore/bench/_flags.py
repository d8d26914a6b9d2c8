"""The codes in `Result.flags`. Files hold them, so they never change."""

NO_WORK = "no-work"
UNJOINED_STREAM = "unjoined-stream"
HOST_BOUND = "host-bound"
HOST_CLOCK = "host-clock"
TORCH = "torch"
UNGATED = "ungated"
STALLED = "stalled"
THROTTLING_UNCHECKED = "throttling-unchecked"
SINGLE_CALL_GRAPH = "single-call-graph"
FLUSHED_BY_WRITING = "flushed-by-writing"
INTERRUPTED = "interrupted"
DROPPED_EARLY = "dropped-early"

INVALID = (NO_WORK, UNJOINED_STREAM)
# A valid result's row shows these, as its figures mislead without them.
CAVEATS = (HOST_BOUND, INTERRUPTED, DROPPED_EARLY)
LABELS = {TORCH: "torch", HOST_CLOCK: "host clock"}

NOTES = {
    NO_WORK: (
        "The function queued nothing on the stream that it was given. To time another library's work, "
        "pass library='torch' or clock='host'."
    ),
    UNJOINED_STREAM: (
        "Work on another stream was not timed. Put other.wait(stream) before it, and stream.wait(other) "
        "after it."
    ),
    HOST_BOUND: "A call takes over ten times as long on the host, and none of that is in the device's time.",
    UNGATED: "Not gated: the time includes Python's.",
    STALLED: "One sample was dropped because the function stalled behind the gate.",
    SINGLE_CALL_GRAPH: (
        "With a reset, or inputs that are overwritten, a replay has one call and its launch counts. "
        "Give calls= for more."
    ),
    FLUSHED_BY_WRITING: (
        "With no compiler for it, the device's cache was flushed by writing, so write-backs are timed."
    ),
    INTERRUPTED: "The run was cut short, before the last samples and the last check.",
    DROPPED_EARLY: "It was clearly slower than the best, so it got few samples and no last check.",
}
