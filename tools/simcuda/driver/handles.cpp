// The table of live handles. A handle is a tagged serial number, so a dead one is recognised.
#include <deque>
#include <unordered_map>

#include "core.h"

namespace simcuda {
namespace {

constexpr const char* kind_names[] = {
    "context", "stream", "event", "pool", "module",     "function",
    "library", "kernel", "graph", "node", "executable", "user_object",
    "green_context",
};

// Like the real driver's, stream and event handles come back, but only after this many more have died.
constexpr size_t quarantine = 256;

struct Table {
    std::unordered_map<uintptr_t, Ref<Object>> live;
    std::deque<uintptr_t> dead;
    uintptr_t issued = 0;
};

struct Tables {
    Table of[std::size(kind_names)];
};

constexpr int tag_shift = 44;
Table& table(Kind kind) { return immortal<Tables>().of[int(kind)]; }
uintptr_t tag(Kind kind) { return uintptr_t(int(kind) + 0x100) << tag_shift; }

}  // namespace

bool is_kind(Kind kind, const void* handle) {
    return reinterpret_cast<uintptr_t>(handle) >> tag_shift == tag(kind) >> tag_shift;
}

void publish(Kind kind, Ref<Object> object) {
    Table& t = table(kind);
    if (t.dead.size() > quarantine) {
        object->handle = t.dead.front();
        t.dead.pop_front();
    } else {
        object->handle = tag(kind) + 16 * ++t.issued;
    }
    t.live[object->handle] = object;
}

void retire(Object& object) {
    const uintptr_t handle = object.handle;
    const Kind kind = Kind((handle >> tag_shift) - 0x100);
    Table& t = table(kind);
    auto found = t.live.find(handle);
    if (found == t.live.end() || found->second.get() != &object) return;
    Ref<Object> last = std::move(found->second);  // its destructor may retire others
    t.live.erase(found);
    if (kind == Kind::stream || kind == Kind::event) t.dead.push_back(handle);
}

Ref<Object> lookup(Kind kind, const void* handle, CUresult status) {
    require(handle != nullptr, status);
    Table& t = table(kind);
    auto found = t.live.find(reinterpret_cast<uintptr_t>(handle));
    if (found != t.live.end()) {
        // These name their context, whichever one is current.
        if ((kind == Kind::stream || kind == Kind::event) && wait_for_context_lock(found->second->context_id))
            return lookup(kind, handle, status);
        return found->second;
    }
    const char* name = kind_names[int(kind)];
    violate(status, is_kind(kind, handle) ? format("use of destroyed %s %p", name, handle)
                                          : format("%p is no %s handle", handle, name));
}

std::vector<Ref<Object>> objects_of(Kind kind) {
    std::vector<Ref<Object>> objects;
    for (auto& [handle, object] : table(kind).live) objects.push_back(object);
    return objects;
}

std::map<std::string, uint64_t> live_handles() {
    std::map<std::string, uint64_t> counts;
    for (size_t kind = 0; kind < std::size(kind_names); ++kind)
        for (auto& [handle, object] : table(Kind(kind)).live)
            if (object->callers_to_destroy) ++counts[kind_names[kind]];
    return counts;
}

}  // namespace simcuda
