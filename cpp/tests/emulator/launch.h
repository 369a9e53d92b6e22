// Runs a kernel's blocks, one after another.
#pragma once

#include "tests/emulator/traffic.h"

namespace emulator {

struct Launch {
  void (*kernel)(const void* params);
  const void* params;
  int blocks, threads, shared_bytes;
  Traffic* traffic;  // Null unless it is wanted, since counting is slow.
};

// Returns what the kernel did wrong, or null.
const char* run(const Launch& launch);

}  // namespace emulator
