#include "graph.h"

#include <algorithm>
#include <iterator>

namespace rtcore::cpu {

rt_graph_refusal compare(const Nodes& current, const Nodes& update) {
    if (current.size() != update.size()) return {nullptr, "the topology changed"};
    for (size_t index = 0; index < update.size(); ++index) {
        void* node = const_cast<Node*>(&update[index]);
        if (current[index].after != update[index].after) return {node, "the topology changed"};
        if (node_kind(current[index].work) != node_kind(update[index].work)) return {node, "a node's kind changed"};
    }
    return {nullptr, nullptr};
}

Node* Capture::add(Work work, Frontier& frontier) {
    std::lock_guard lock(mutex_);
    nodes_.push_back({std::move(work), frontier, nodes_.size()});
    frontier = {nodes_.size() - 1};
    return &nodes_.back();
}

void Capture::merge(const Frontier& other, Frontier& frontier) {
    Frontier both;
    std::set_union(frontier.begin(), frontier.end(), other.begin(), other.end(), std::back_inserter(both));
    frontier = std::move(both);
}

void Capture::add_stream(Stream* stream) {
    std::lock_guard lock(mutex_);
    streams_.push_back(stream);
}

std::vector<Stream*> Capture::streams() {
    std::lock_guard lock(mutex_);
    return streams_;
}

std::vector<bool> Capture::ancestors(const Frontier& frontier) const {
    std::vector<bool> reached(nodes_.size(), false);
    for (size_t index : frontier) reached[index] = true;
    for (size_t index = nodes_.size(); index-- > 0;)
        if (reached[index])
            for (size_t earlier : nodes_[index].after) reached[earlier] = true;
    return reached;
}

Graph Capture::finish(const Frontier& origin) {
    std::lock_guard lock(mutex_);
    const std::vector<bool> joined = ancestors(origin);
    if (std::find(joined.begin(), joined.end(), false) != joined.end()) return nullptr;
    return std::make_shared<const Nodes>(std::move(nodes_));
}

}  // namespace rtcore::cpu
