// The schedule is as unkind as CUDA allows. A warp runs to its next block barrier before another starts, a lane runs to
// its next meeting before another starts, and every other block goes backwards. Shared memory starts as NaNs.
#include "tests/emulator/launch.h"

#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>

#include "tests/emulator/fiber.h"

namespace emulator {
namespace {

void thread_body();

struct Thread {
  Fiber fiber{thread_body};
  int index;
  Op op;  // Where it has paused.
  Registers* registers;
  int commits = 0;
  std::deque<std::pair<int, Copy>> copies;  // With the commit that each belongs to.
  int block_barriers = 0, warp_barriers = 0;
};

class Block {
 public:
  Block(const Launch& launch, int index)
      : launch(launch),
        index(index),
        memory(static_cast<uint8_t*>(std::malloc(launch.shared_bytes))),
        tokens(static_cast<int64_t*>(std::calloc(2 + 2 * launch.threads / kLanes, sizeof(int64_t)))),
        threads_(std::make_unique<Thread[]>(launch.threads)) {
    std::memset(memory, 0xFF, launch.shared_bytes);
    for (int i = 0; i < launch.threads; ++i) threads_[i].index = i;
  }
  ~Block() { std::free(memory), std::free(tokens); }

  void run() {
    const int warps = launch.threads / kLanes;
    for (int exited = 0; exited == 0 && !error;) {
      for (int i = 0; i < warps && !error; ++i) exited += run_warp(in_order(i, warps)) == Op::kExit;
      if (!error && exited != 0 && exited != warps) error = "some warps left while others waited at a barrier";
    }
  }

  const Launch& launch;
  const int index;
  uint8_t* const memory;
  int64_t* const tokens;  // What barriers release and acquire: two for the block, then two for each warp.
  Thread* current = nullptr;
  RequestLog log;
  const char* error = nullptr;

 private:
  int in_order(int i, int count) const { return index % 2 ? count - 1 - i : i; }

  Op run_warp(int warp) {
    Thread* lanes = &threads_[warp * kLanes];
    for (Registers* registers[kLanes];; execute(lanes[0].op, registers)) {
      for (int i = 0; i < kLanes && !error; ++i) (current = lanes + in_order(i, kLanes))->fiber.resume();
      if (launch.traffic) log.flush(*launch.traffic);
      for (int i = 0; i < kLanes && !error; ++i) {
        registers[i] = lanes[i].registers;
        if (lanes[i].op != lanes[0].op) error = "a warp's lanes came to different collective instructions";
      }
      if (error || lanes[0].op == Op::kExit || lanes[0].op == Op::kSyncBlock) return lanes[0].op;
    }
  }

  std::unique_ptr<Thread[]> threads_;
};

Block* block;
int64_t start_token, end_token;

void thread_body() {
  Fiber::acquire(&start_token);
  block->launch.kernel(block->launch.params);
  Fiber::release(&end_token);
  block->current->op = Op::kExit;
  block->current->fiber.pause();
}

void require(bool holds, const char* error) {
  if (holds) return;
  block->error = error;
  block->current->fiber.pause();
}

}  // namespace

int thread_index() { return block->current->index; }
int block_index() { return block->index; }

uint8_t* shared(int at, int bytes, Site site, const void* from) {
  require(at >= 0 && at + bytes <= block->launch.shared_bytes, "shared memory was accessed out of bounds");
  require(at % bytes == 0 && reinterpret_cast<uintptr_t>(from) % bytes == 0, "an access was misaligned");
  if (block->launch.traffic && site.file) block->log.add(thread_index() % kLanes, site, at, bytes, from);
  return block->memory + at;
}

// Only barriers order memory. Successive ones alternate between two tokens, or a thread that has run on to the next
// would hand what it did in between to the threads that are still leaving this one.
void meet(Op op, Registers& registers) {
  Thread& self = *block->current;
  int64_t* token = op == Op::kSyncBlock  ? block->tokens + self.block_barriers++ % 2
                   : op == Op::kSyncWarp ? block->tokens + 2 + self.index / kLanes * 2 + self.warp_barriers++ % 2
                                         : nullptr;
  self.op = op, self.registers = &registers;
  if (token) Fiber::release(token);
  self.fiber.pause();
  if (token) Fiber::acquire(token);
}

void start_copy(const Copy& copy) { block->current->copies.emplace_back(block->current->commits, copy); }

void commit_copies() { ++block->current->commits; }

bool finish_copy(int pending_commits, Copy& copy) {
  Thread& self = *block->current;
  if (self.copies.empty() || self.copies.front().first >= self.commits - pending_commits) return false;
  copy = self.copies.front().second;
  self.copies.pop_front();
  return true;
}

const char* run(const Launch& launch) {
  const char* error = nullptr;
  Fiber::release(&start_token);
  for (int index = 0; index < launch.blocks && !error; ++index) {
    Block running(launch, index);
    block = &running;
    running.run();
    error = running.error;
  }
  Fiber::acquire(&end_token);  // Not sooner, since nothing orders one block after another.
  return error;
}

}  // namespace emulator
