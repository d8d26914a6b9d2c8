// Tensor maps. The opaque bytes simply hold the arguments, which simcuda.tensor_map_fields reads back.
#include "memory.h"

namespace simcuda {
namespace {

struct TensorMapFields {
    char mark[8];
    uint64_t flags;  // other libraries change this word too, so it holds no argument
    uint64_t address;
    uint64_t strides[4];
    uint32_t extents[5];
    uint16_t box[5];
    uint8_t element_strides[5];
    uint8_t data_type, rank, interleave, swizzle, l2_promotion, fill;
};
static_assert(sizeof(TensorMapFields) <= sizeof(CUtensorMap));

constexpr unsigned tensor_element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
constexpr uint64_t large_tensor_bytes = 128 << 10;

}  // namespace

OFFER(cuTensorMapEncodeTiled, 12000, health,
      (CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address, const cuuint64_t* extents,
       const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* element_strides,
       CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion l2_promotion,
       CUtensorMapFloatOOBfill fill)) {
    current_context();
    require(has_hopper_features(), CUDA_ERROR_NOT_SUPPORTED);
    require(map && uintptr_t(map) % 64 == 0 && address && extents && box && element_strides);
    require(unsigned(type) <= CU_TENSOR_MAP_DATA_TYPE_16U6_ALIGN16B &&
            unsigned(interleave) <= CU_TENSOR_MAP_INTERLEAVE_32B &&
            unsigned(swizzle) <= CU_TENSOR_MAP_SWIZZLE_128B_ATOM_64B &&
            unsigned(l2_promotion) <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B &&
            unsigned(fill) <= CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA);
    if (type >= std::size(tensor_element_bytes) || swizzle > CU_TENSOR_MAP_SWIZZLE_128B)
        not_simulated("a tensor map with packed elements or a swizzle of 32- or 64-byte chunks");
    require(rank >= (interleave ? 3 : 1) && rank <= 5 && (strides || rank == 1));
    const unsigned alignment = interleave == CU_TENSOR_MAP_INTERLEAVE_32B ? 32 : 16;
    require(uintptr_t(address) % alignment == 0);
    const auto allocation = live_allocation_at(CUdeviceptr(address));

    TensorMapFields fields{};
    memcpy(fields.mark, "simcuda", sizeof fields.mark);
    fields.address = uintptr_t(address);
    uint64_t inner_stride = tensor_element_bytes[type];
    bool dense = true;
    for (unsigned axis = 0; axis < rank; ++axis) {
        require(extents[axis] > 0 && extents[axis] <= uint64_t{1} << 31);
        require(box[axis] > 0 && box[axis] <= 256 && element_strides[axis] > 0 && element_strides[axis] <= 8);
        fields.extents[axis] = extents[axis];
        fields.box[axis] = box[axis];
        fields.element_strides[axis] = element_strides[axis];
        if (axis + 1 == rank) break;
        require(strides[axis] % alignment == 0 && strides[axis] < uint64_t{1} << 40);
        require(strides[axis] / extents[axis] >= inner_stride);
        dense = dense && strides[axis] == extents[axis] * inner_stride;
        inner_stride = fields.strides[axis] = strides[axis];
    }
    const unsigned row_bytes = box[0] * tensor_element_bytes[type];
    if (!interleave) require(row_bytes % 16 == 0 && (!swizzle || row_bytes <= 16u << swizzle));
    require(interleave != CU_TENSOR_MAP_INTERLEAVE_32B || swizzle == CU_TENSOR_MAP_SWIZZLE_32B);
    require(!fill || type >= CU_TENSOR_MAP_DATA_TYPE_FLOAT16);
    // On Blackwell bit 85 marks a tensor of 128 KiB or more, as CCCL's driver_api.h shows. The driver's release
    // notes (595.71.05) say that it is also set, wrongly, for a tensor that is not dense in a smaller allocation.
    const bool large = extents[rank - 1] >= (large_tensor_bytes + inner_stride - 1) / inner_stride;
    const bool mistaken = !dense && allocation && allocation->size < large_tensor_bytes;
    if (settings().architecture >= 100 && settings().architecture < 130 && (large || mistaken))
        fields.flags = uint64_t{1} << 21;
    fields.data_type = type;
    fields.rank = rank;
    fields.interleave = interleave;
    fields.swizzle = swizzle;
    fields.l2_promotion = l2_promotion;
    fields.fill = fill;
    *map = {};
    memcpy(map, &fields, sizeof fields);
}

}  // namespace simcuda
