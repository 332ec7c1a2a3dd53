// All that differs between Linux and other systems. The rest of csrc/ needs only POSIX.
#pragma once
#include <cstddef>

namespace qspec::platform {

// Zeroed address space that takes memory only where it is written. Throws std::bad_alloc.
void* map_zeroed(size_t bytes);
void unmap(void* base, size_t bytes);

bool has_arm_dot_products();
// Asks the system to let this process use the AMX registers, and returns whether it does.
bool request_amx();

}  // namespace qspec::platform
