// User objects.
#include <climits>

#include "graph.h"

namespace simcuda {
namespace {

struct UserObject : Object {
    static constexpr Kind kind = Kind::user_object;
    std::weak_ptr<UserResource> resource;
    Ref<UserResource> callers_hold;
    uint64_t callers_references = 0;
};

Ref<UserObject> find_object(CUuserObject handle, unsigned count) {
    require(count > 0 && count <= INT_MAX);
    return find<UserObject>(handle, CUDA_ERROR_INVALID_VALUE);
}

void give_up(UserObject& object, unsigned count) {
    if (count > object.callers_references)
        violate(CUDA_ERROR_INVALID_VALUE, "the caller does not own that many references");
    object.callers_references -= count;
    if (object.callers_references == 0) object.callers_hold.reset();
}

}  // namespace

UserResource::~UserResource() {
    retire(*find<UserObject>(reinterpret_cast<void*>(handle)));
    destroy_later(destructor, data);
}

OFFER(cuUserObjectCreate, 11030, health,
      (CUuserObject* handle, void* data, CUhostFn destructor, unsigned count, unsigned flags)) {
    require(handle && destructor && count > 0 && count <= INT_MAX &&
            flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    auto object = create<UserObject>();
    object->resource = object->callers_hold = std::make_shared<UserResource>();
    object->callers_hold->destructor = destructor;
    object->callers_hold->data = data;
    object->callers_hold->handle = object->handle;
    object->callers_references = count;
    *handle = object->as<CUuserObject>();
}

OFFER(cuUserObjectRetain, 11030, health, (CUuserObject handle, unsigned count)) {
    auto object = find_object(handle, count);
    object->callers_hold = object->resource.lock();
    object->callers_references += count;
}

OFFER(cuUserObjectRelease, 11030, health, (CUuserObject handle, unsigned count)) {
    give_up(*find_object(handle, count), count);
}

OFFER(cuGraphRetainUserObject, 11030, health,
      (CUgraph graph_handle, CUuserObject handle, unsigned count, unsigned flags)) {
    auto graph = find_graph(graph_handle);
    auto object = find_object(handle, count);
    require(flags <= CU_GRAPH_USER_OBJECT_MOVE);
    auto resource = object->resource.lock();
    if (flags == CU_GRAPH_USER_OBJECT_MOVE) give_up(*object, count);
    graph->references[resource] += count;
}

OFFER(cuGraphReleaseUserObject, 11030, health, (CUgraph graph_handle, CUuserObject handle, unsigned count)) {
    auto graph = find_graph(graph_handle);
    auto held = graph->references.find(find_object(handle, count)->resource.lock());
    require(held != graph->references.end() && held->second >= count);
    if ((held->second -= count) == 0) graph->references.erase(held);
}

}  // namespace simcuda
