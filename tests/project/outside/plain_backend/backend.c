/* A device with memory, streams and events, but no kernels or graphs. Each stream is a thread. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <rtcore/backend.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { ALIGNMENT = 64 };
static const uint64_t CAPACITY = 8ull << 30;

typedef struct Watcher {
    struct Watcher* next;
    rt_notification notify;
    void* argument;
} Watcher;

/* One recording of an event. It outlives the event while work refers to it. */
typedef struct Mark {
    int references, reached;
    double milliseconds;
    Watcher* watchers;
} Mark;

typedef struct Event {
    Mark* latest;
} Event;

typedef struct Work {
    struct Work* next;
    enum { COPY, FILL, CALL, RECORD, WAIT } kind;
    char* target;
    const char* source;
    uint64_t count;
    rt_host_function function;
    void* argument;
    Mark* mark;
    uint32_t width;
    char pattern[];
} Work;

typedef struct Stream {
    Work *first, *last; /* the first stays in the list while it runs */
    int closed;
    pthread_cond_t changed;
} Stream;

/* One lock guards everything, and is never held while work runs. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t mark_reached = PTHREAD_COND_INITIALIZER;
static uint64_t used_bytes;
static _Atomic uint32_t device_flags;

static rt_status unlock(rt_status status) {
    pthread_mutex_unlock(&lock);
    return status;
}

static void explain(rt_status status, rt_failure* failure) {
    snprintf(failure->name, sizeof failure->name, "PLAIN_STATUS_%d", status);
}

static rt_status device_count(int* count) {
    *count = 1;
    return RT_OK;
}

static rt_status device_open(int index, void** device, rt_device_info* info) {
    *device = &lock;
    *info = (rt_device_info){.name = "Plain C device", .arch = "plain", .total_memory = CAPACITY,
                             .multiprocessor_count = 1, .alignment = ALIGNMENT};
    return RT_OK;
}

static rt_status device_memory(void* device, uint64_t* free_bytes, uint64_t* total_bytes) {
    pthread_mutex_lock(&lock);
    *free_bytes = CAPACITY - used_bytes;
    *total_bytes = CAPACITY;
    return unlock(RT_OK);
}

static rt_status device_get_flags(void* device, uint32_t* flags) {
    *flags = device_flags;
    return RT_OK;
}

static rt_status device_set_flags(void* device, uint32_t flags) {
    device_flags = flags;
    return RT_OK;
}

/* A block's size is kept in front of it. */
static rt_status allocate(void* device, uint64_t nbytes, uint64_t* pointer) {
    void* block;
    pthread_mutex_lock(&lock);
    if (nbytes > CAPACITY - used_bytes || posix_memalign(&block, ALIGNMENT, ALIGNMENT + nbytes))
        return unlock(RT_OUT_OF_MEMORY);
    used_bytes += *(uint64_t*)block = nbytes;
    *pointer = (uintptr_t)block + ALIGNMENT;
    return unlock(RT_OK);
}

static rt_status release(void* device, uint64_t pointer) {
    uint64_t* block = (uint64_t*)(uintptr_t)(pointer - ALIGNMENT);
    pthread_mutex_lock(&lock);
    used_bytes -= *block;
    free(block);
    return unlock(RT_OK);
}

static void drop(Mark* mark) {
    if (mark && --mark->references == 0) free(mark);
}

/* Called, and returns, with the lock held. */
static void perform(Work* work) {
    if (work->kind == WAIT) {
        while (!work->mark->reached) pthread_cond_wait(&mark_reached, &lock);
    } else if (work->kind == RECORD) {
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        work->mark->milliseconds = now.tv_sec * 1e3 + now.tv_nsec * 1e-6;
        work->mark->reached = 1;
        pthread_cond_broadcast(&mark_reached);
        for (Watcher* watcher; (watcher = work->mark->watchers); free(watcher)) {
            work->mark->watchers = watcher->next;
            watcher->notify(watcher->argument, RT_OK);
        }
    } else {
        pthread_mutex_unlock(&lock);
        if (work->kind == CALL) work->function(work->argument);
        else if (work->kind == COPY) memcpy(work->target, work->source, work->count);
        else if (work->width == 1) memset(work->target, work->pattern[0], work->count);
        else for (uint64_t i = 0; i < work->count; i++) memcpy(work->target + i * work->width, work->pattern, work->width);
        pthread_mutex_lock(&lock);
    }
}

static void* serve(void* argument) {
    Stream* stream = argument;
    pthread_mutex_lock(&lock);
    while (stream->first || !stream->closed) {
        Work* work = stream->first;
        if (!work) {
            pthread_cond_wait(&stream->changed, &lock);
            continue;
        }
        perform(work);
        stream->first = work->next;
        drop(work->mark);
        free(work);
    }
    pthread_mutex_unlock(&lock);
    pthread_cond_destroy(&stream->changed);
    free(stream);
    return NULL;
}

static rt_status stream_create(void* device, rt_stream_options* options, void** created) {
    pthread_t thread;
    Stream* stream = calloc(1, sizeof *stream);
    if (!stream) return RT_OUT_OF_MEMORY;
    pthread_cond_init(&stream->changed, NULL);
    if (pthread_create(&thread, NULL, serve, stream)) {
        free(stream);
        return RT_OPERATING_SYSTEM;
    }
    pthread_detach(thread);
    options->priority = 0;
    *created = stream;
    return RT_OK;
}

static rt_status stream_destroy(void* device, void* stream) {
    pthread_mutex_lock(&lock);
    ((Stream*)stream)->closed = 1;
    pthread_cond_signal(&((Stream*)stream)->changed);
    return unlock(RT_OK);
}

static rt_status stream_query(void* device, void* stream, uint64_t patience_ns) {
    pthread_mutex_lock(&lock);
    return unlock(((Stream*)stream)->first ? RT_NOT_READY : RT_OK);
}

/* Called with the lock held. */
static rt_status append(Stream* stream, Work described, const void* pattern) {
    Work* work = malloc(sizeof *work + described.width);
    if (!work) return RT_OUT_OF_MEMORY;
    *work = described;
    if (pattern) memcpy(work->pattern, pattern, work->width);
    if (work->mark) work->mark->references++;
    *(stream->first ? &stream->last->next : &stream->first) = work;
    stream->last = work;
    pthread_cond_signal(&stream->changed);
    return RT_OK;
}

static rt_status stream_wait(void* device, void* stream, void* event) {
    pthread_mutex_lock(&lock);
    Mark* mark = ((Event*)event)->latest;
    return unlock(mark ? append(stream, (Work){.kind = WAIT, .mark = mark}, NULL) : RT_OK);
}

static rt_status event_create(void* device, uint32_t flags, void** event) {
    return (*event = calloc(1, sizeof(Event))) ? RT_OK : RT_OUT_OF_MEMORY;
}

static rt_status event_destroy(void* device, void* event) {
    pthread_mutex_lock(&lock);
    drop(((Event*)event)->latest);
    free(event);
    return unlock(RT_OK);
}

static rt_status event_record(void* device, void* stream, void* event) {
    Mark* mark = calloc(1, sizeof *mark);
    if (!mark) return RT_OUT_OF_MEMORY;
    mark->references = 1;
    pthread_mutex_lock(&lock);
    rt_status status = append(stream, (Work){.kind = RECORD, .mark = mark}, NULL);
    drop(status == RT_OK ? ((Event*)event)->latest : mark);
    if (status == RT_OK) ((Event*)event)->latest = mark;
    return unlock(status);
}

static rt_status event_query(void* device, void* event, uint64_t patience_ns) {
    pthread_mutex_lock(&lock);
    Mark* mark = ((Event*)event)->latest;
    return unlock(!mark || mark->reached ? RT_OK : RT_NOT_READY);
}

static rt_status event_notify(void* device, void* event, uint64_t lane, uint64_t order, rt_notification notify,
                              void* argument) {
    pthread_mutex_lock(&lock);
    Mark* mark = ((Event*)event)->latest;
    if (!mark || mark->reached) {
        notify(argument, RT_OK);
        return unlock(RT_OK);
    }
    Watcher* watcher = malloc(sizeof *watcher);
    if (!watcher) return unlock(RT_OUT_OF_MEMORY);
    *watcher = (Watcher){mark->watchers, notify, argument};
    mark->watchers = watcher;
    return unlock(RT_OK);
}

static rt_status event_elapsed(void* device, void* start, void* end, double* milliseconds) {
    pthread_mutex_lock(&lock);
    Mark *first = ((Event*)start)->latest, *second = ((Event*)end)->latest;
    if (!first || !second) return unlock(RT_INVALID_HANDLE);
    if (!first->reached || !second->reached) return unlock(RT_NOT_READY);
    *milliseconds = second->milliseconds - first->milliseconds;
    return unlock(RT_OK);
}

static rt_status copy(void* device, void* stream, uint64_t target, uint64_t source, uint64_t nbytes) {
    Work work = {.kind = COPY, .target = (char*)(uintptr_t)target, .source = (char*)(uintptr_t)source, .count = nbytes};
    pthread_mutex_lock(&lock);
    return unlock(append(stream, work, NULL));
}

static rt_status fill(void* device, void* stream, uint64_t target, const void* pattern, uint32_t width,
                      uint64_t count) {
    Work work = {.kind = FILL, .target = (char*)(uintptr_t)target, .count = count, .width = width};
    pthread_mutex_lock(&lock);
    return unlock(append(stream, work, pattern));
}

static rt_status call(void* device, void* stream, rt_host_function function, void* argument) {
    pthread_mutex_lock(&lock);
    return unlock(append(stream, (Work){.kind = CALL, .function = function, .argument = argument}, NULL));
}

rt_backend plain_table = {
    .size = sizeof(rt_backend),
    .abi = RT_BACKEND_ABI,
    .explain = explain,
    .device_count = device_count,
    .device_open = device_open,
    .device_memory = device_memory,
    .device_get_flags = device_get_flags,
    .device_set_flags = device_set_flags,
    .allocate = allocate,
    .free = release,
    .allocate_pinned = allocate,
    .free_pinned = release,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_query = stream_query,
    .stream_wait = stream_wait,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .event_record = event_record,
    .event_query = event_query,
    .event_elapsed = event_elapsed,
    .copy = copy,
    .fill = fill,
    .call = call,
    .event_notify = event_notify,
};
