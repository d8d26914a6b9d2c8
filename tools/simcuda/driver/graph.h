// Graphs, their nodes and the user objects that they keep alive.
#pragma once

#include "context.h"

namespace simcuda {

// Its destructor runs once no reference is left: the caller's, a graph's, an executable's or a launch's.
struct UserResource {
    CUhostFn destructor = nullptr;
    void* data = nullptr;
    uintptr_t handle = 0;
    ~UserResource();
};

using UserReferences = std::map<Ref<UserResource>, uint64_t>;

struct Graph;

struct Node : Object {
    static constexpr Kind kind = Kind::node;
    Graph* graph = nullptr;
    Ref<const Work> work;
    std::vector<Node*> dependencies;
    uintptr_t cloned_from = 0;
};

struct Graph : Object {
    static constexpr Kind kind = Kind::graph;
    std::vector<Ref<Node>> nodes;  // each after its dependencies
    UserReferences references;
    bool being_captured = false;
    std::weak_ptr<Object> executable;  // the last one made from it

    bool has_memory_nodes() const;
};

inline Ref<Graph> find_graph(CUgraph handle) { return find<Graph>(handle, CUDA_ERROR_INVALID_VALUE); }
inline Ref<Node> find_node(CUgraphNode handle) { return find<Node>(handle, CUDA_ERROR_INVALID_VALUE); }

// The edge from a kernel to one that was captured with programmatic stream serialization is the only one with data.
inline bool is_programmatic_edge(const Work& from, const Work& to) {
    return to.is_programmatic() && from.type() == CU_GRAPH_NODE_TYPE_KERNEL;
}

CUgraphNode add_node(Graph& graph, Ref<const Work> work, const CUgraphNode* dependencies, size_t count);
void destroy_graph(Graph& graph);
void require_plain_edges(const CUgraphEdgeData* edges, size_t count);

}  // namespace simcuda
