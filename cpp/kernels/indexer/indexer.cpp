// One indexer call: store the new keys, and then score and choose for a few tokens at a time.
#include <numeric>

#include "kernels/kernels.h"

namespace tllm {
namespace {

constexpr int64_t kTaskEntries = 2048;
constexpr int64_t kHeldScores = 1 << 20;

struct Token {
  int64_t sequence, token, position;
  float* scores;
};

std::vector<Token> checked_tokens(const IndexParams& p) {
  std::vector<Token> tokens;
  for (int64_t i = 0; i < p.num_sequences; ++i) {
    const Sequence& s = p.sequences[i];
    if (s.new_tokens == 0) continue;
    const int32_t* table = p.block_table + i * p.block_table_width;
    const int64_t page_tokens = p.page_entries * p.ratio;
    const int64_t pages = (int64_t{s.past} + s.new_tokens + page_tokens - 1) / page_tokens;
    if (s.new_tokens < 0 || s.past < 0 || s.token_start < (tokens.empty() ? 0 : tokens.back().token + 1) ||
        s.new_tokens > p.tokens - s.token_start || pages > p.block_table_width ||
        !std::all_of(table, table + pages, [&](int32_t page) { return page >= 0 && page < p.num_pages; })) {
      throw std::invalid_argument("sequence " + std::to_string(i) + " has tokens or pages that the indexer lacks");
    }
    for (int64_t j = 0; j < s.new_tokens; ++j) tokens.push_back({i, s.token_start + j, s.past + j, nullptr});
  }
  return tokens;
}

// The tokens of the best entries, and then those that no entry has yet. Of equal scores, the earlier wins.
void choose(const IndexParams& p, const Token& t) {
  const int64_t entries = (t.position + 1) / p.ratio, kept = std::min(entries, p.budget);
  int32_t *order = task_scratch().take<int32_t>(entries), *out = p.chosen + t.token * p.width;
  std::iota(order, order + entries, 0);
  if (kept < entries) {
    std::nth_element(order, order + kept, order + entries, [&](int32_t a, int32_t b) {
      return t.scores[a] > t.scores[b] || (t.scores[a] == t.scores[b] && a < b);
    });
    std::sort(order, order + kept);
  }
  for (int64_t i = 0; i < kept * p.ratio; ++i)
    *out++ = static_cast<int32_t>(order[i / p.ratio] * p.ratio + i % p.ratio);
  for (int64_t j = entries * p.ratio; j <= t.position; ++j) *out++ = static_cast<int32_t>(j);
}

}  // namespace

void run(const Kernels& kernels, const Threads& threads, const IndexParams& p) {
  std::vector<Token> tokens = checked_tokens(p);
  std::fill_n(p.chosen, p.tokens * p.width, -1);
  int64_t longest = 0;
  for (const Token& t : tokens) {
    if ((t.position + 1) % p.ratio == 0) kernels.store_index_key(p, t.token, p.row(t.sequence, t.position / p.ratio));
    longest = std::max(longest, t.position / p.ratio + 4);
  }
  const int64_t count = static_cast<int64_t>(tokens.size());
  const int64_t together = std::min(count, 1 + kHeldScores / (longest + 1));
  thread_local Scratch held;
  float* scores = held.take<float>(together * longest);
  for (int64_t first = 0; first < count; first += together) {
    const int64_t size = std::min(together, count - first);
    std::vector<ScoreTask> tasks;
    for (int64_t i = 0; i < size; ++i) {
      Token& t = tokens[first + i];
      const int64_t entries = (t.position + 1) / p.ratio;
      t.scores = scores + i * longest;
      for (int64_t begin = 0; entries > p.budget && begin < entries; begin += kTaskEntries) {
        tasks.push_back({t.sequence, t.token, begin, std::min(begin + kTaskEntries, entries), t.scores});
      }
    }
    run_tasks(threads, tasks.size(), [&](int64_t i) { kernels.score_entries(p, tasks[i]); });
    run_tasks(threads, size, [&](int64_t i) { choose(p, tokens[first + i]); });
  }
}

}  // namespace tllm
