/* The least that an array library needs to offer DLPack's exchange table, written from dlpack.h.
 *
 * Each of its arrays has an attribute `address`, which is that of 1,024 floats on GPU 0.
 */
#include <Python.h>
#include <stdint.h>

typedef struct managed {
    uint32_t major, minor;
    void* context;
    void (*deleter)(struct managed*);
    uint64_t flags;
    void* data;
    int32_t device_type, device_id, dimensions;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} managed;

void* current_stream;
static int64_t extent = 1024, stride = 1;

static void release(managed* tensor) { free(tensor); }

static int export(void* array, managed** tensor) {
    static PyObject* name;
    if (!name) name = PyUnicode_InternFromString("address");
    PyObject* address = name ? PyObject_GetAttr(array, name) : NULL;
    if (!address) return -1;
    void* data = PyLong_AsVoidPtr(address);
    Py_DECREF(address);
    if (!(*tensor = malloc(sizeof(managed)))) return PyErr_NoMemory(), -1;
    **tensor = (managed){1, 3, NULL, release, 0, data, 2, 0, 1, 2, 32, 1, &extent, &stride, 0};
    return 0;
}

static int name_stream(int device_type, int32_t device_id, void** stream) {
    *stream = current_stream;
    return 0;
}

struct {
    uint32_t major, minor;
    void *older, *allocate, *export, *to_object, *describe, *name_stream;
} table = {1, 3, NULL, NULL, export, NULL, NULL, name_stream};
