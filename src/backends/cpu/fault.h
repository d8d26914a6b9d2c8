// Why work failed.
#pragma once

#include <cstdarg>
#include <cstdio>
#include <memory>
#include <string>

#include "rtcore/backend.h"

namespace rtcore::cpu {

struct Fault {
    rt_status status;
    std::string text;
};
using FaultPtr = std::shared_ptr<const Fault>;

__attribute__((format(printf, 1, 2))) inline std::string format(const char* pattern, ...) {
    va_list arguments, again;
    va_start(arguments, pattern);
    va_copy(again, arguments);
    const int length = std::vsnprintf(nullptr, 0, pattern, arguments);
    std::string text(length > 0 ? length : 0, '\0');
    std::vsnprintf(text.data(), text.size() + 1, pattern, again);
    va_end(again);
    va_end(arguments);
    return text;
}

}  // namespace rtcore::cpu
