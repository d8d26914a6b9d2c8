// XLA FFI handlers for the tests, on float32 arrays. They use the C interface alone, which is the same in
// every jaxlib, and so can claim whichever FFI version the plugin has.
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "xla/ffi/api/c_api.h"

int not_a_function = 1;
atomic_int gate_open = 1;

static int answer_version(XLA_FFI_CallFrame* frame, int minors_ahead) {
    if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) return 0;
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    metadata->api_version = frame->api->api_version;
    metadata->api_version.minor_version += minors_ahead;
    return 1;
}

static XLA_FFI_Error* scale(XLA_FFI_CallFrame* frame, float factor) {
    const XLA_FFI_Buffer *x = frame->args.args[0], *y = frame->rets.rets[0];
    int64_t count = 1;
    for (int64_t axis = 0; axis < x->rank; ++axis) count *= x->dims[axis];
    for (int64_t i = 0; i < count; ++i) ((float*)y->data)[i] = factor * ((const float*)x->data)[i];
    return NULL;
}

static void wait_at_gate(void) {
    while (!gate_open) usleep(200);
}

XLA_FFI_Error* twice(XLA_FFI_CallFrame* frame) { return answer_version(frame, 0) ? NULL : scale(frame, 2); }

XLA_FFI_Error* thrice(XLA_FFI_CallFrame* frame) { return answer_version(frame, 0) ? NULL : scale(frame, 3); }

XLA_FFI_Error* too_new(XLA_FFI_CallFrame* frame) { return answer_version(frame, 1) ? NULL : scale(frame, 1); }

XLA_FFI_Error* gated_copy(XLA_FFI_CallFrame* frame) {
    if (answer_version(frame, 0)) return NULL;
    wait_at_gate();
    return scale(frame, 1);
}

XLA_FFI_Error* gated_failure(XLA_FFI_CallFrame* frame) {
    if (answer_version(frame, 0)) return NULL;
    wait_at_gate();
    XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, "the handler gave up",
                                       XLA_FFI_Error_Code_OUT_OF_RANGE};
    return frame->api->XLA_FFI_Error_Create(&error);
}
