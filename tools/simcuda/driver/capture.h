// Stream capture, and the calls that it forbids.
#pragma once

#include "context.h"

namespace simcuda {

struct Graph;

struct Capture {
    uint64_t id = 0;
    uint64_t thread = 0;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    bool invalidated = false;
    Ref<Graph> graph;                  // null once the capture has ended
    std::vector<Ref<Stream>> streams;  // the first began it
};

[[noreturn]] void invalidate(Capture& capture, CUresult status);

// For a call that is unsafe during capture: applies the thread's and the captures' modes.
void forbid_unsafe_call();

void forbid_while_capturing(const Context& context);

// Fails if the stream's capture is invalidated, or it is the legacy stream and a blocking one captures.
void check_captures(const Stream& stream);

void capture_work(Stream& stream, Ref<const Work> work);
void join_capture(const Ref<Stream>& stream, const Event& event);

// For a stream that is being destroyed.
void abandon_capture(Stream& stream);

}  // namespace simcuda
