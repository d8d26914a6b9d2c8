#include "capture.h"

#include <set>

#include "graph.h"

namespace simcuda {
namespace {

std::vector<Ref<Capture>>& captures() { return immortal<std::vector<Ref<Capture>>>(); }

template <class Predicate>
void invalidate_all(CUresult status, Predicate applies) {
    bool any = false;
    for (auto& capture : captures())
        if (applies(*capture)) any = capture->invalidated = true;
    require(!any, status);
}

bool blocks_legacy_stream(const Capture& capture, const Stream& legacy) {
    return std::any_of(capture.streams.begin(), capture.streams.end(), [&](const Ref<Stream>& stream) {
        return stream->context == legacy.context && stream->queue->blocking;
    });
}

void extend_tail(Stream& stream, const std::vector<CUgraphNode>& nodes) {
    auto& tail = stream.capture_tail;
    for (CUgraphNode node : nodes)
        if (std::find(tail.begin(), tail.end(), node) == tail.end()) tail.push_back(node);
}

bool all_joined(const Capture& capture) {
    std::set<const Node*> reached;
    std::vector<const Node*> pending;
    for (CUgraphNode node : capture.streams.front()->capture_tail) pending.push_back(find<Node>(node).get());
    while (!pending.empty()) {
        const Node* node = pending.back();
        pending.pop_back();
        if (reached.insert(node).second)
            pending.insert(pending.end(), node->dependencies.begin(), node->dependencies.end());
    }
    for (auto& stream : capture.streams)
        for (CUgraphNode node : stream->capture_tail)
            if (!reached.count(find<Node>(node).get())) return false;
    return true;
}

Ref<Graph> finish(Ref<Capture> capture) {
    for (auto& stream : std::exchange(capture->streams, {})) {
        stream->capture.reset();
        stream->capture_tail.clear();
    }
    captures().erase(std::find(captures().begin(), captures().end(), capture));
    return std::move(capture->graph);
}

CUstreamCaptureStatus status_of(const Stream& stream) {
    if (stream.is_legacy)
        for (auto& capture : captures())
            require(!blocks_legacy_stream(*capture, stream), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (!stream.capture) return CU_STREAM_CAPTURE_STATUS_NONE;
    return stream.capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                       : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

void describe_capture(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                      const CUgraphNode** tail, const CUgraphEdgeData** edges, size_t* tail_length) {
    auto stream = find_stream(handle);
    require(tail || !edges);
    out(status) = status_of(*stream);
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    stream->capture_edges.resize(stream->capture_tail.size());
    set_optional(id, stream->capture->id);
    set_optional(graph, stream->capture->graph->as<CUgraph>());
    set_optional(tail, stream->capture_tail.data());
    set_optional(edges, stream->capture_edges.data());
    set_optional(tail_length, stream->capture_tail.size());
}

}  // namespace

void invalidate(Capture& capture, CUresult status) {
    capture.invalidated = true;
    fail(status);
}

void forbid_unsafe_call() {
    const Thread& thread = this_thread();
    if (thread.capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
    invalidate_all(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [&](const Capture& capture) {
        if (capture.thread == thread.id) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
        return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
               thread.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    });
}

void forbid_while_capturing(const Context& context) {
    invalidate_all(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [&](const Capture& capture) {
        return std::any_of(capture.streams.begin(), capture.streams.end(),
                           [&](const Ref<Stream>& stream) { return stream->context.get() == &context; });
    });
}

void check_captures(const Stream& stream) {
    if (stream.capture) require(!stream.capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    if (stream.is_legacy)
        invalidate_all(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                       [&](const Capture& capture) { return blocks_legacy_stream(capture, stream); });
}

void capture_work(Stream& stream, Ref<const Work> work) {
    auto& tail = stream.capture_tail;
    tail = {add_node(*stream.capture->graph, std::move(work), tail.data(), tail.size())};
}

void join_capture(const Ref<Stream>& stream, const Event& event) {
    Capture& capture = *event.capture;
    require(capture.graph != nullptr);
    require(!capture.invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    if (stream->is_legacy) invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (!stream->capture) {
        stream->capture = event.capture;
        capture.streams.push_back(stream);
    } else if (stream->capture != event.capture) {
        stream->capture->invalidated = true;
        invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    }
    extend_tail(*stream, event.capture_tail);
}

void abandon_capture(Stream& stream) {
    if (stream.capture && stream.capture->streams.front().get() == &stream)
        destroy_graph(*finish(stream.capture));
}

OFFER(cuThreadExchangeStreamCaptureMode, 10010, init, (CUstreamCaptureMode* mode)) {
    require(unsigned(out(mode)) <= CU_STREAM_CAPTURE_MODE_RELAXED);
    std::swap(*mode, this_thread().capture_mode);
}

OFFER(cuStreamBeginCapture, 10010, health, (CUstream handle, CUstreamCaptureMode mode)) {
    auto stream = find_stream(handle);
    require(unsigned(mode) <= CU_STREAM_CAPTURE_MODE_RELAXED);
    require(!stream->is_legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    auto capture = std::make_shared<Capture>();
    capture->id = unique_id();
    capture->thread = this_thread().id;
    capture->mode = mode;
    capture->graph = create<Graph>();
    capture->graph->being_captured = true;
    capture->streams = {stream};
    stream->capture = capture;
    captures().push_back(capture);
}

OFFER(cuStreamEndCapture, 10000, health, (CUstream handle, CUgraph* result)) {
    auto stream = find_stream(handle);
    set_optional(result, nullptr);
    Ref<Capture> capture = stream->capture;
    require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    if (capture->streams.front() != stream) invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture->thread != this_thread().id)
        invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);

    const CUresult status = capture->invalidated   ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                            : all_joined(*capture) ? CUDA_SUCCESS
                                                   : CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    Ref<Graph> graph = finish(capture);
    graph->being_captured = false;
    if (status || !result) destroy_graph(*graph);
    if (status) fail(status);
    set_optional(result, graph->as<CUgraph>());
}

OFFER(cuStreamIsCapturing, 10000, health, (CUstream handle, CUstreamCaptureStatus* status)) {
    out(status) = status_of(*find_stream(handle));
}

OFFER(cuStreamGetCaptureInfo, 11030, health,
      (CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
       const CUgraphNode** tail, size_t* tail_length)) {
    describe_capture(handle, status, id, graph, tail, nullptr, tail_length);
}

OFFER(cuStreamGetCaptureInfo, 12030, health,
      (CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
       const CUgraphNode** tail, const CUgraphEdgeData** edges, size_t* tail_length)) {
    describe_capture(handle, status, id, graph, tail, edges, tail_length);
}

OFFER(cuStreamUpdateCaptureDependencies, 12030, health,
      (CUstream handle, CUgraphNode* nodes, const CUgraphEdgeData* edges, size_t count, unsigned flags)) {
    auto stream = working_stream(handle);
    require(stream->capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    require((nodes || count == 0) && flags <= CU_STREAM_SET_CAPTURE_DEPENDENCIES);
    require_plain_edges(edges, count);
    const std::vector<CUgraphNode> given(nodes, nodes + count);
    for (CUgraphNode node : given) require(find_node(node)->graph == stream->capture->graph.get());
    if (flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES) stream->capture_tail.clear();
    extend_tail(*stream, given);
}

}  // namespace simcuda
