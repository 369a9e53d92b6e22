// The instructions that a warp's lanes execute together.
#pragma once

#include "tests/emulator/runtime.h"

namespace emulator {

constexpr int kLanes = 32;

void execute(Op op, Registers* const lanes[kLanes]);

}  // namespace emulator
