// What an emulated kernel asks of the emulator. Each CUDA thread is a fiber that runs until it must meet others.
//
// The runtime is built without sanitizers, and never touches a kernel's memory. ptx.h does, as part of the kernel.
#pragma once

#include <stdint.h>

namespace emulator {

enum class Op {
  kExit,
  kSyncBlock,
  kSyncWarp,
  kAny,
  kShuffle,
  kLoadMatrices,
  kLoadMatricesTransposed,
  kTranspose,
  kMmaFp16,
  kMmaBf16,
  kMmaTf32,
};

// A lane's operands, and then its results.
struct Registers {
  uint32_t at[10];
};

struct Copy {
  int to;
  uint32_t data[4];
};

// The place in the source of a memory instruction. Lanes that pass it together make one request.
struct Site {
  const char* file = __builtin_FILE();
  int line = __builtin_LINE();
};

#pragma GCC visibility push(default)

int thread_index();
int block_index();

// The address of shared memory, once the access is found in bounds and aligned. `from` is a copy's global source.
uint8_t* shared(int at, int bytes, Site site, const void* from = nullptr);

// Returns once the whole warp, or block, has come to the same instruction.
void meet(Op op, Registers& registers);

// A thread's asynchronous copies land only when it waits for them.
void start_copy(const Copy& copy);
void commit_copies();
bool finish_copy(int pending_commits, Copy& copy);

// NVIDIA's own conversions.
float from_fp16(uint16_t bits);
uint16_t to_fp16(float x);
uint16_t to_bf16(float x);
uint32_t from_e2m1_pair(uint8_t codes);

#pragma GCC visibility pop

}  // namespace emulator
