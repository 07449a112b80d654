// The calls that Linux has and POSIX lacks. A port to another system replaces system.cpp alone.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torch_ext {

// Of one core; 0 if the system does not tell.
int64_t system_l2_bytes();

bool system_has_arm_dot_product();

// Asks for the right to use its registers, for the whole process.
bool system_allows_amx();

// Only a hint.
void system_prefer_huge_pages(void* start, size_t bytes);

}  // namespace torch_ext
