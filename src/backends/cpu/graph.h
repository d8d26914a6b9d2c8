// Captured work and its dependencies.
#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "work.h"

namespace rtcore::cpu {

class Stream;

// The nodes that a stream's next node must follow, as sorted indices.
using Frontier = std::vector<size_t>;

struct Node {
    Work work;
    Frontier after;
    size_t index;
};

// In capture order, which respects every dependency. A node's address is its handle, so nodes never move.
using Nodes = std::deque<Node>;
using Graph = std::shared_ptr<const Nodes>;

// Why `update` cannot replace `current`; a null reason if it can.
rt_graph_refusal compare(const Nodes& current, const Nodes& update);

// Shared by the streams of one capture, which different threads may drive.
class Capture {
public:
    Node* add(Work work, Frontier& frontier);
    void merge(const Frontier& other, Frontier& frontier);
    void add_stream(Stream* stream);
    // Null unless every node leads to the origin stream's frontier.
    Graph finish(const Frontier& origin);
    std::vector<Stream*> streams();

private:
    std::vector<bool> ancestors(const Frontier& frontier) const;

    std::mutex mutex_;
    Nodes nodes_;
    std::vector<Stream*> streams_;
};

}  // namespace rtcore::cpu
