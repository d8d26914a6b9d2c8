// How loading and running stop. Image::load and Image::run turn this into an Outcome.
#pragma once

#include <string>

#include "image.h"

namespace simcuda::kernels {

struct Failure {
    Status status;
    std::string message;
};

[[noreturn]] void fail(Status status, const std::string& message);

std::string hex(uint64_t value);

constexpr uint64_t align_up(uint64_t value, uint64_t alignment) {
    return (value + alignment - 1) / alignment * alignment;
}

}  // namespace simcuda::kernels
