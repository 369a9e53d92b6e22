// Counts what a warp's memory requests would cost on a GPU.
#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "tests/emulator/instructions.h"

namespace emulator {

struct Traffic {
  int64_t shared_requests = 0;
  int64_t bank_conflicts = 0;  // Passes through the banks beyond the fewest that a request of its width takes.
  int64_t copied_bytes = 0;
  int64_t sector_bytes = 0;  // Of the 32-byte sectors that each request's copies touch.
};

// Collects a warp's accesses between two meetings. Each lane's nth access at one site belongs to one request.
class RequestLog {
 public:
  void add(int lane, Site site, int at, int bytes, const void* from) {
    const int nth = visits_[{site.file, site.line, lane}]++;
    requests_[{site.file, site.line, nth}].push_back({lane, at, bytes, reinterpret_cast<uintptr_t>(from)});
  }

  void flush(Traffic& traffic) {
    for (const auto& [key, accesses] : requests_) count(accesses, traffic);
    requests_.clear(), visits_.clear();
  }

 private:
  struct Access {
    int lane, at, bytes;
    uintptr_t from;
  };

  // The 32 banks serve 128 bytes at a time, so wide accesses go by half or quarter warps. Equal words are broadcast.
  static void count(const std::vector<Access>& accesses, Traffic& traffic) {
    std::map<std::pair<int, int>, std::set<int>> words;  // By phase and bank.
    std::set<uintptr_t> sectors;
    for (const Access& x : accesses) {
      const int phase = x.lane * std::max(x.bytes, 4) / 128;
      for (int word = x.at / 4; word * 4 < x.at + x.bytes; ++word) words[{phase, word % 32}].insert(word);
      if (x.from) sectors.insert(x.from / 32), traffic.copied_bytes += x.bytes;
    }
    size_t passes[4] = {1, 1, 1, 1};
    for (const auto& [place, distinct] : words) passes[place.first] = std::max(passes[place.first], distinct.size());
    for (size_t count : passes) traffic.bank_conflicts += count - 1;
    traffic.shared_requests += 1, traffic.sector_bytes += 32 * sectors.size();
  }

  using Key = std::tuple<const char*, int, int>;
  std::map<Key, int> visits_;
  std::map<Key, std::vector<Access>> requests_;
};

}  // namespace emulator
