// Executable graphs: instantiate, update and launch.
#include <queue>
#include <set>

#include "capture.h"
#include "graph.h"
#include "module.h"

namespace simcuda {
namespace {

struct Step {
    Ref<const Work> work;
    std::vector<size_t> dependencies;
    uintptr_t node;
};

// Queued behind each launch, so that the user objects outlive it.
struct LaunchEnd : Work {
    UserReferences references;
};

struct Executable : Object {
    static constexpr Kind kind = Kind::executable;
    std::vector<Step> steps;  // as the graph's nodes
    std::vector<size_t> order;
    Ref<LaunchEnd> end;
    cuuint64_t flags = 0;
    Mark last_launch;
};

Ref<Executable> find_executable(CUgraphExec handle) {
    return find<Executable>(handle, CUDA_ERROR_INVALID_VALUE);
}

std::vector<Step> steps_of(const Graph& graph) {
    std::map<const Node*, size_t> positions;
    std::vector<Step> steps;
    for (auto& node : graph.nodes) {
        Step step{node->work, {}, node->handle};
        for (const Node* dependency : node->dependencies) step.dependencies.push_back(positions[dependency]);
        positions[node.get()] = steps.size();
        steps.push_back(std::move(step));
    }
    return steps;
}

// Of the nodes that are ready the newest goes first, so a missing edge changes the result.
std::vector<size_t> order_of(const std::vector<Step>& steps) {
    std::vector<std::vector<size_t>> dependents(steps.size());
    std::vector<size_t> missing, order;
    std::priority_queue<size_t> ready;
    for (size_t i = 0; i < steps.size(); ++i) {
        missing.push_back(steps[i].dependencies.size());
        if (missing[i] == 0) ready.push(i);
        for (size_t dependency : steps[i].dependencies) dependents[dependency].push_back(i);
    }
    while (!ready.empty()) {
        order.push_back(ready.top());
        ready.pop();
        for (size_t dependent : dependents[order.back()])
            if (--missing[dependent] == 0) ready.push(dependent);
    }
    return order;
}

Ref<LaunchEnd> launch_end(const Graph& graph) {
    auto end = std::make_shared<LaunchEnd>();
    end->references = graph.references;
    return end;
}

Ref<Executable> instantiate(CUgraph handle, cuuint64_t flags) {
    current_context();
    auto graph = find_graph(handle);
    if (flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) not_simulated("launching a graph from the device");
    require(flags < 2 * CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
    require(graph->executable.expired() || !graph->has_memory_nodes(), CUDA_ERROR_NOT_SUPPORTED);
    auto executable = create<Executable>();
    executable->steps = steps_of(*graph);
    executable->order = order_of(executable->steps);
    executable->end = launch_end(*graph);
    executable->flags = flags;
    graph->executable = executable;
    return executable;
}

Ref<Stream> stream_for_graph(CUstream handle) {
    auto stream = working_stream(handle);
    if (stream->capture) invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return stream;
}

void finish_launch(Executable& executable, Stream& stream, Ref<const Work> last) {
    enqueue(stream, std::move(last));
    executable.last_launch = stream.queue->tail();
    stream.queue->take_slot();
}

void upload(Executable& executable, Stream& stream) {
    stream.queue->order_after(executable.last_launch);
    finish_launch(executable, stream, std::make_shared<Work>());
}

// Fails, with nothing changed, unless each of the launch's allocations and frees can be made.
void prepare_memory(const Executable& executable) {
    std::set<Allocation*> made;
    for (size_t i : executable.order) {
        const Work& work = *executable.steps[i].work;
        if (work.type() != CU_GRAPH_NODE_TYPE_MEM_ALLOC && work.type() != CU_GRAPH_NODE_TYPE_MEM_FREE)
            continue;
        Allocation* allocation = static_cast<const GraphMemoryWork&>(work).allocation.get();
        if (work.type() == CU_GRAPH_NODE_TYPE_MEM_FREE) {
            require(allocation->outstanding || made.count(allocation));
        } else {
            require(!allocation->outstanding ||
                    executable.flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
            made.insert(allocation);
        }
    }
    try {
        for (Allocation* allocation : made) charge_graph_memory(*allocation);
    } catch (const Failure&) {
        for (Allocation* allocation : made) refund_graph_memory(*allocation);
        throw;
    }
}

CUgraphExecUpdateResultInfo compare(const std::vector<Step>& before, const std::vector<Step>& after) {
    if (before.size() != after.size()) return {CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, nullptr, nullptr};
    const auto node = [&](size_t i) { return reinterpret_cast<CUgraphNode>(after[i].node); };
    for (size_t i = 0; i < after.size(); ++i) {
        const auto &old_edges = before[i].dependencies, &new_edges = after[i].dependencies;
        if (old_edges.size() != new_edges.size())
            return {CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, node(i), nullptr};
        for (size_t edge = 0; edge < new_edges.size(); ++edge)
            if (old_edges[edge] != new_edges[edge] ||
                is_programmatic_edge(*before[old_edges[edge]].work, *before[i].work) !=
                    is_programmatic_edge(*after[new_edges[edge]].work, *after[i].work))
                return {CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, node(i), node(new_edges[edge])};
    }
    for (size_t i = 0; i < after.size(); ++i) {
        const Work &old_work = *before[i].work, &new_work = *after[i].work;
        if (old_work.type() != new_work.type())
            return {CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED, node(i), nullptr};
        const bool kernel = old_work.type() == CU_GRAPH_NODE_TYPE_KERNEL;
        const auto cooperative = [](const Work& work) {
            return static_cast<const KernelWork&>(work).attributes.cooperative;
        };
        if (kernel && cooperative(old_work) != cooperative(new_work))
            return {CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED, node(i), nullptr};
        if (old_work.can_become(new_work)) continue;
        return {kernel ? CU_GRAPH_EXEC_UPDATE_ERROR_UNSUPPORTED_FUNCTION_CHANGE
                       : CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED,
                node(i), nullptr};
    }
    return {CU_GRAPH_EXEC_UPDATE_SUCCESS, nullptr, nullptr};
}

}  // namespace

OFFER(cuGraphInstantiateWithFlags, 11040, health,
      (CUgraphExec* handle, CUgraph graph, unsigned long long flags)) {
    require(handle && !(flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD));
    *handle = instantiate(graph, flags)->as<CUgraphExec>();
}

OFFER(cuGraphInstantiateWithParams, 12000, health,
      (CUgraphExec* handle, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS* options)) {
    out(options).result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
    options->hErrNode_out = nullptr;
    require(handle != nullptr);
    auto stream = options->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD
                      ? stream_for_graph(options->hUploadStream)
                      : nullptr;
    auto executable = instantiate(graph, options->flags);
    *handle = executable->as<CUgraphExec>();
    options->result_out = CUDA_GRAPH_INSTANTIATE_SUCCESS;
    if (stream) upload(*executable, *stream);
}

OFFER(cuGraphExecGetFlags, 12000, health, (CUgraphExec executable, cuuint64_t* flags)) {
    out(flags) = find_executable(executable)->flags & ~cuuint64_t(CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD);
}

OFFER(cuGraphExecDestroy, 10000, health, (CUgraphExec executable)) { retire(*find_executable(executable)); }

OFFER(cuGraphUpload, 11010, health, (CUgraphExec executable, CUstream stream)) {
    upload(*find_executable(executable), *stream_for_graph(stream));
}

OFFER(cuGraphLaunch, 10000, health, (CUgraphExec handle, CUstream stream_handle)) {
    auto executable = find_executable(handle);
    auto stream = stream_for_graph(stream_handle);
    prepare_memory(*executable);
    stream->queue->order_after(executable->last_launch);
    for (size_t i : executable->order) executable->steps[i].work->submit(*stream);
    finish_launch(*executable, *stream, executable->end);
}

OFFER(cuGraphExecUpdate, 12000, health,
      (CUgraphExec handle, CUgraph graph_handle, CUgraphExecUpdateResultInfo* result)) {
    out(result) = {CU_GRAPH_EXEC_UPDATE_ERROR, nullptr, nullptr};
    auto executable = find_executable(handle);
    auto graph = find_graph(graph_handle);
    const std::vector<Step> steps = steps_of(*graph);
    *result = compare(executable->steps, steps);
    require(result->result == CU_GRAPH_EXEC_UPDATE_SUCCESS, CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
    for (size_t i = 0; i < steps.size(); ++i) executable->steps[i].work = steps[i].work;
    executable->end = launch_end(*graph);
}

OFFER(cuGraphExecKernelNodeSetParams, 12000, health,
      (CUgraphExec handle, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* shape)) {
    auto executable = find_executable(handle);
    auto& steps = executable->steps;
    const uintptr_t wanted = find_node(node)->handle;
    auto step =
        std::find_if(steps.begin(), steps.end(), [&](const Step& step) { return step.node == wanted; });
    require(step != steps.end() && step->work->type() == CU_GRAPH_NODE_TYPE_KERNEL);
    auto work = plan_kernel_node(shape, step->work.get());
    require(step->work->can_become(*work));
    step->work = work;
}

}  // namespace simcuda
