// Building and inspecting graphs.
#include "graph.h"

#include "module.h"
#include "transfer.h"

namespace simcuda {
namespace {

// The driver's way with lists: count them if there is no array, else fill it and pad it with nulls.
void report_nodes(const std::vector<Node*>& nodes, CUgraphNode* array, size_t* count) {
    const size_t room = out(count);
    *count = array ? std::min(room, nodes.size()) : nodes.size();
    for (size_t i = 0; array && i < room; ++i) array[i] = i < nodes.size() ? nodes[i]->as<CUgraphNode>() : nullptr;
}

// Either end's array may be null. Edges that have data cannot be listed without it.
void report_edges(const std::vector<Node*>& sources, const std::vector<Node*>& targets, CUgraphNode* from,
                  CUgraphNode* to, CUgraphEdgeData* edges, size_t* count) {
    size_t room = out(count);
    require(from || to || !edges);
    for (size_t i = 0; (from || to) && i < room; ++i) {
        const bool programmatic = i < sources.size() && is_programmatic_edge(*sources[i]->work, *targets[i]->work);
        require(edges || !programmatic, CUDA_ERROR_LOSSY_QUERY);
        if (edges) edges[i] = {};
        if (!programmatic) continue;
        edges[i].from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
        edges[i].type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    }
    if (from && to) report_nodes(sources, from, &room);
    report_nodes(to ? targets : sources, to ? to : from, count);
}

template <class Predicate>
std::vector<Node*> nodes_where(const Graph& graph, Predicate wanted) {
    std::vector<Node*> nodes;
    for (auto& node : graph.nodes)
        if (wanted(*node)) nodes.push_back(node.get());
    return nodes;
}

template <class T>
const T& work_of(CUgraphNode handle, CUgraphNodeType type) {
    const Work& work = *find_node(handle)->work;
    require(work.type() == type);
    return static_cast<const T&>(work);
}

void add(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies, size_t count,
         Ref<const Work> work) {
    require(node != nullptr);
    *node = add_node(*find_graph(graph), std::move(work), dependencies, count);
}

}  // namespace

bool Graph::has_memory_nodes() const {
    return std::any_of(nodes.begin(), nodes.end(), [](const Ref<Node>& node) {
        return node->work->type() == CU_GRAPH_NODE_TYPE_MEM_ALLOC ||
               node->work->type() == CU_GRAPH_NODE_TYPE_MEM_FREE;
    });
}

CUgraphNode add_node(Graph& graph, Ref<const Work> work, const CUgraphNode* dependencies, size_t count) {
    require(dependencies || count == 0);
    std::vector<Node*> before;
    for (size_t i = 0; i < count; ++i) {
        Node* dependency = find_node(dependencies[i]).get();
        require(dependency->graph == &graph &&
                std::find(before.begin(), before.end(), dependency) == before.end());
        before.push_back(dependency);
    }
    auto node = create<Node>();
    node->callers_to_destroy = false;
    node->graph = &graph;
    node->work = std::move(work);
    node->dependencies = std::move(before);
    graph.nodes.push_back(node);
    return node->as<CUgraphNode>();
}

void destroy_graph(Graph& graph) {
    for (auto& node : std::exchange(graph.nodes, {})) retire(*node);
    graph.references.clear();
    retire(graph);
}

void require_plain_edges(const CUgraphEdgeData* edges, size_t count) {
    for (size_t i = 0; edges && i < count; ++i)
        if (edges[i].type || edges[i].from_port || edges[i].to_port) not_simulated("an edge with data");
}

OFFER(cuGraphCreate, 10000, health, (CUgraph* graph, unsigned flags)) {
    require(graph && flags == 0);
    *graph = create<Graph>()->as<CUgraph>();
}

OFFER(cuGraphDestroy, 10000, health, (CUgraph handle)) {
    auto graph = find_graph(handle);
    if (graph->being_captured) violate(CUDA_ERROR_ILLEGAL_STATE, "the graph still belongs to its capture");
    destroy_graph(*graph);
}

OFFER(cuGraphClone, 10000, health, (CUgraph* result, CUgraph handle)) {
    auto original = find_graph(handle);
    require(result != nullptr);
    require(!original->has_memory_nodes(), CUDA_ERROR_NOT_SUPPORTED);
    auto clone = create<Graph>();
    clone->references = original->references;
    std::map<const Node*, CUgraphNode> copies;
    for (auto& node : original->nodes) {
        std::vector<CUgraphNode> dependencies;
        for (const Node* dependency : node->dependencies) dependencies.push_back(copies[dependency]);
        copies[node.get()] = add_node(*clone, node->work, dependencies.data(), dependencies.size());
        clone->nodes.back()->cloned_from = node->handle;
    }
    *result = clone->as<CUgraph>();
}

OFFER(cuGraphNodeFindInClone, 10000, health, (CUgraphNode* result, CUgraphNode original, CUgraph clone)) {
    const uintptr_t handle = find_node(original)->handle;
    const auto found =
        nodes_where(*find_graph(clone), [&](const Node& node) { return node.cloned_from == handle; });
    require(!found.empty());
    out(result) = found.front()->as<CUgraphNode>();
}

OFFER(cuGraphAddEmptyNode, 10000, health,
      (CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies, size_t count)) {
    add(node, graph, dependencies, count, std::make_shared<Work>());
}

OFFER(cuGraphAddKernelNode, 12000, health,
      (CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies, size_t count,
       const CUDA_KERNEL_NODE_PARAMS* shape)) {
    add(node, graph, dependencies, count, plan_kernel_node(shape));
}

OFFER(cuGraphAddHostNode, 10000, health,
      (CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies, size_t count,
       const CUDA_HOST_NODE_PARAMS* call)) {
    require(call && call->fn);
    add(node, graph, dependencies, count, std::make_shared<HostWork>(call->fn, call->userData));
}

OFFER(cuGraphDestroyNode, 10000, health, (CUgraphNode handle)) {
    auto node = find_node(handle);
    Graph& graph = *node->graph;
    if (graph.being_captured) violate(CUDA_ERROR_ILLEGAL_STATE, "the graph still belongs to its capture");
    require(!graph.has_memory_nodes());
    for (auto& other : graph.nodes) {
        auto& dependencies = other->dependencies;
        dependencies.erase(std::remove(dependencies.begin(), dependencies.end(), node.get()),
                           dependencies.end());
    }
    graph.nodes.erase(std::find(graph.nodes.begin(), graph.nodes.end(), node));
    retire(*node);
}

OFFER(cuGraphGetNodes, 10000, health, (CUgraph graph, CUgraphNode* nodes, size_t* count)) {
    report_nodes(nodes_where(*find_graph(graph), [](const Node&) { return true; }), nodes, count);
}

OFFER(cuGraphGetRootNodes, 10000, health, (CUgraph graph, CUgraphNode* nodes, size_t* count)) {
    const auto is_root = [](const Node& node) { return node.dependencies.empty(); };
    report_nodes(nodes_where(*find_graph(graph), is_root), nodes, count);
}

OFFER(cuGraphGetEdges, 12030, health,
      (CUgraph graph, CUgraphNode* from, CUgraphNode* to, CUgraphEdgeData* edges, size_t* count)) {
    require(!from == !to);
    std::vector<Node*> sources, targets;
    for (auto& node : find_graph(graph)->nodes) {
        sources.insert(sources.end(), node->dependencies.begin(), node->dependencies.end());
        targets.resize(sources.size(), node.get());
    }
    report_edges(sources, targets, from, to, edges, count);
}

OFFER(cuGraphNodeGetDependencies, 12030, health,
      (CUgraphNode node, CUgraphNode* nodes, CUgraphEdgeData* edges, size_t* count)) {
    Node* target = find_node(node).get();
    report_edges(target->dependencies, std::vector(target->dependencies.size(), target), nodes, nullptr, edges, count);
}

OFFER(cuGraphNodeGetDependentNodes, 12030, health,
      (CUgraphNode handle, CUgraphNode* nodes, CUgraphEdgeData* edges, size_t* count)) {
    auto node = find_node(handle);
    const auto depends = [&](const Node& other) {
        return std::count(other.dependencies.begin(), other.dependencies.end(), node.get()) > 0;
    };
    const std::vector<Node*> targets = nodes_where(*node->graph, depends);
    report_edges(std::vector(targets.size(), node.get()), targets, nullptr, nodes, edges, count);
}

OFFER(cuGraphNodeGetType, 10000, health, (CUgraphNode node, CUgraphNodeType* type)) {
    out(type) = find_node(node)->work->type();
}

OFFER(cuGraphKernelNodeGetParams, 12000, health, (CUgraphNode node, CUDA_KERNEL_NODE_PARAMS* shape)) {
    out(shape) = work_of<KernelWork>(node, CU_GRAPH_NODE_TYPE_KERNEL).shape;
}

OFFER(cuGraphKernelNodeSetParams, 12000, health, (CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* shape)) {
    find_node(node)->work = plan_kernel_node(shape, &work_of<KernelWork>(node, CU_GRAPH_NODE_TYPE_KERNEL));
}

OFFER(cuGraphKernelNodeGetAttribute, 11000, health,
      (CUgraphNode node, CUkernelNodeAttrID attribute, CUkernelNodeAttrValue* value)) {
    const LaunchAttributes& kept = work_of<KernelWork>(node, CU_GRAPH_NODE_TYPE_KERNEL).attributes;
    if (attribute == CU_LAUNCH_ATTRIBUTE_COOPERATIVE)
        out(value).cooperative = kept.cooperative;
    else if (attribute == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
        out(value).clusterDim = {kept.cluster[0], kept.cluster[1], kept.cluster[2]};
    else
        not_simulated(format("kernel node attribute %d", attribute));
}

OFFER(cuGraphHostNodeGetParams, 10000, health, (CUgraphNode node, CUDA_HOST_NODE_PARAMS* call)) {
    auto& work = work_of<HostWork>(node, CU_GRAPH_NODE_TYPE_HOST);
    out(call) = {work.function, work.data};
}

OFFER(cuGraphMemsetNodeGetParams, 10000, health, (CUgraphNode node, CUDA_MEMSET_NODE_PARAMS* shape)) {
    auto& work = work_of<MemsetWork>(node, CU_GRAPH_NODE_TYPE_MEMSET);
    out(shape) = {work.to.address, work.to.pitch, work.value, work.element_size, work.width, work.height};
}

OFFER(cuGraphMemcpyNodeGetParams, 10000, health, (CUgraphNode node, CUDA_MEMCPY3D* result)) {
    auto& work = work_of<CopyWork>(node, CU_GRAPH_NODE_TYPE_MEMCPY);
    CUDA_MEMCPY3D& shape = out(result) = {};
    shape.srcMemoryType = shape.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
    shape.srcDevice = work.from.address;
    shape.srcPitch = work.from.pitch;
    shape.dstDevice = work.to.address;
    shape.dstPitch = work.to.pitch;
    shape.WidthInBytes = work.width;
    shape.Height = work.to.rows_per_plane;
    shape.Depth = work.rows / shape.Height;
    if (shape.Depth == 1) return;
    shape.srcHeight = work.from.plane_pitch / work.from.pitch;
    shape.dstHeight = work.to.plane_pitch / work.to.pitch;
}

}  // namespace simcuda
