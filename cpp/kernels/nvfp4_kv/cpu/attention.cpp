// One attention call: write the pages, attend, and only then update the ring.
#include <algorithm>
#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace tllm {
namespace {

constexpr int kLongestSequence = 1 << 24;  // Positions are compared as floats.
constexpr int kTasksPerThread = 4;
// Each piece of a context prepares the queries and reads the exact keys again, so short ones are only for idle threads.
constexpr int kShortestSplit = 2048, kShortestSplitIfIdle = 512;

// The tables' contents change with every call and decide every address, so they are checked here.
void check_tables(const AttentionCall& call) {
  const AttentionParams& p = call.params;
  int64_t next_token = 0;
  for (int i = 0; i < p.num_sequences; ++i) {
    const auto require = [&](bool holds, const char* what) {
      if (!holds) throw std::invalid_argument("sequence " + std::to_string(i) + " of the batch " + what);
    };
    const auto require_pages = [&](const int32_t* table, int64_t width, int64_t pages, int begin, int end) {
      require(end <= width, "needs more pages than its table lists");
      require(std::all_of(table + i * width + begin, table + i * width + end,
                          [&](int32_t page) { return page >= 0 && page < pages; }),
              "names a page outside the pool");
    };
    const Sequence& s = p.sequences[i];
    if (s.new_tokens == 0) continue;
    require(s.new_tokens > 0 && s.token_start >= next_token && s.new_tokens <= p.tokens - s.token_start,
            "has tokens that overlap another's or lie outside the inputs");
    next_token = s.token_start + s.new_tokens;
    require(s.past >= 0 && s.past <= kLongestSequence - s.new_tokens, "has a length outside 0 to 16,777,216");
    require_pages(p.block_table, p.block_table_width, p.num_pages,
                  call.keys_of(s, s.past).first.begin / static_cast<int>(p.tokens_per_block),
                  ceil_div(s.past + s.new_tokens, p.tokens_per_block));
    if (p.ring_table == nullptr) continue;
    require(
        s.exact_first >= 0 && s.exact_first <= p.ring_first && s.exact_recent >= 0 && s.exact_recent <= p.ring_recent,
        "claims more exact tokens than a ring holds");
    require_pages(p.ring_table, p.ring_table_width, p.num_ring_pages, 0,
                  ceil_div(call.first_rows() + call.recent_rows(), call.ring_rows_per_page));
  }
}

std::vector<AppendTask> plan_append(const AttentionCall& call) {
  const AttentionParams& p = call.params;
  std::vector<AppendTask> tasks;
  for (int head = 0; head < p.kv_heads; ++head) {
    for (int i = 0; i < p.num_sequences; ++i) {
      const Sequence& s = p.sequences[i];
      for (int begin = s.past, end; begin < s.past + s.new_tokens; begin = end) {
        end = std::min((begin / kTileTokens + 1) * kTileTokens, s.past + s.new_tokens);
        if (tasks.empty() || tasks.back().kv_head != head || tasks.back().count + end - begin > kTileTokens) {
          tasks.push_back({head, 0, {}, true, p.writes_pages != 0});
        }
        for (int position = begin; position < end; ++position) {
          tasks.back().tokens[tasks.back().count++] = {i, position};
        }
      }
    }
  }
  return tasks;
}

// A lone token gives too few decode tasks to keep the threads busy. If none of those reads the token's tile, it is
// quantized beside them and not before.
bool writes_late(const AttentionCall& call, int64_t threads) {
  const AttentionParams& p = call.params;
  if (threads == 1 || !p.q || !p.writes_pages || p.tokens != 1 || p.num_sequences != 1 || p.sequences->new_tokens != 1)
    return false;
  const int past = p.sequences->past;
  return call.keys_of(*p.sequences, past).packed.end <= past / kTileTokens * kTileTokens;
}

// An indexer chooses all tokens of a sequence that is no longer than its list.
bool is_sparse(const AttentionParams& p, const Sequence& s) {
  return p.chosen && s.past + s.new_tokens > p.chosen_width;
}

// All of a token's heads share one expansion of its keys, unless threads would be left idle.
std::vector<QueryRows> plan_sparse(const AttentionCall& call, int64_t threads) {
  const AttentionParams& p = call.params;
  const int group = call.group();
  const int heads = clamp(ceil_div(group, ceil_div(threads, p.tokens * p.kv_heads)), kDecodeHeads, kSparseHeads);
  std::vector<QueryRows> tasks;
  for (int i = 0; i < p.num_sequences; ++i) {
    for (int token = 0; is_sparse(p, p.sequences[i]) && token < p.sequences[i].new_tokens; ++token) {
      for (int head = 0; head < p.kv_heads; ++head) {
        for (int row = 0; row < group; row += heads) {
          tasks.push_back({i, head, {token * group + row, token * group + std::min(row + heads, group)}});
        }
      }
    }
  }
  return tasks;
}

// Later rows see more keys, so they come first and the short tasks fill the gaps at the end.
std::vector<QueryRows> plan_prefill(const AttentionCall& call) {
  const AttentionParams& p = call.params;
  std::vector<QueryRows> tasks;
  for (int i = 0; i < p.num_sequences; ++i) {
    if (p.sequences[i].new_tokens <= 1 || is_sparse(p, p.sequences[i])) continue;
    const int rows = p.sequences[i].new_tokens * call.group();
    for (int row = (rows - 1) / kPrefillRows * kPrefillRows; row >= 0; row -= kPrefillRows) {
      for (int head = 0; head < p.kv_heads; ++head) {
        tasks.push_back({i, head, {row, std::min(row + kPrefillRows, rows)}});
      }
    }
  }
  return tasks;
}

// Splits the contexts that are long beside the whole batch, so that one sequence can fill every core.
std::vector<DecodeTask> plan_decode(const AttentionCall& call, int64_t threads) {
  const AttentionParams& p = call.params;
  const auto packed_keys = [&](const Sequence& s) { return call.keys_of(s, s.past).packed.size(); };
  int64_t work = 0, contexts = 0;
  for (int i = 0; i < p.num_sequences; ++i) {
    if (p.sequences[i].new_tokens == 1) work += packed_keys(p.sequences[i]) * p.kv_heads, contexts += p.kv_heads;
  }
  const int64_t shortest = contexts < threads ? kShortestSplitIfIdle : kShortestSplit;
  const int64_t piece = threads > 1 ? std::max(shortest, work / (threads * kTasksPerThread)) : work + 1;

  std::vector<DecodeTask> tasks;
  const int heads_per_task = ceil_div(call.group(), ceil_div(call.group(), kDecodeHeads));
  for (int head = 0; head < p.kv_heads; ++head) {  // Outermost, so that the head's matrices stay in cache.
    for (int i = 0; i < p.num_sequences; ++i) {
      if (p.sequences[i].new_tokens != 1 || is_sparse(p, p.sequences[i])) continue;
      const int splits =
          p.splits > 0 ? static_cast<int>(p.splits) : std::max(1, ceil_div(packed_keys(p.sequences[i]), piece));
      for (int row = 0; row < call.group(); row += heads_per_task) {
        const QueryRows queries{i, head, {row, std::min(row + heads_per_task, call.group())}};
        for (int split = 0; split < splits; ++split) tasks.push_back({queries, split, splits, nullptr, nullptr});
      }
    }
  }
  return tasks;
}

void attend_all(const Kernels& kernels, const Threads& threads, const AttentionCall& call,
                const std::vector<AppendTask>& late) {
  const std::vector<QueryRows> prefills = plan_prefill(call);
  std::vector<DecodeTask> decodes = plan_decode(call, threads.count), merges;

  int64_t partial_rows = 0;
  for (const DecodeTask& task : decodes) partial_rows += task.splits > 1 ? task.queries.rows.size() : 0;
  Scratch softmax_scratch, sums_scratch;
  Softmax* softmax = softmax_scratch.take<Softmax>(partial_rows);
  float* sums = sums_scratch.take<float>(partial_rows * call.value_dim);
  for (DecodeTask& task : decodes) {
    if (task.splits == 1) continue;
    task.softmax = softmax, task.sums = sums;
    if (task.split + 1 < task.splits) continue;
    merges.push_back(task);
    softmax += int64_t{task.splits} * task.queries.rows.size();
    sums += int64_t{task.splits} * task.queries.rows.size() * call.value_dim;
  }

  const std::vector<QueryRows> sparse = plan_sparse(call, threads.count);
  run_tasks(threads, sparse.size(), [&](int64_t i) { kernels.attend_chosen(call, sparse[i]); });
  run_tasks(threads, prefills.size() + decodes.size() + 2 * late.size(), [&](size_t i) {
    if (i < prefills.size()) return kernels.prefill(call, prefills[i]);
    if ((i -= prefills.size()) < decodes.size()) return kernels.decode(call, decodes[i]);
    i -= decodes.size();
    kernels.append(call, late[i / 2], i % 2);
  });
  run_tasks(threads, merges.size(), [&](int64_t i) { kernels.merge(call, merges[i]); });
}

void update_rings(const AttentionCall& call) {
  for (int i = 0; i < call.params.num_sequences; ++i) {
    const Sequence& s = call.params.sequences[i];
    for (int j = s.past, end = s.past + s.new_tokens; j < end; ++j) {
      if (call.stays_exact(j, end)) {
        std::copy_n(call.exact(i, 0, j), call.exact_row, call.ring_row(i, j));
      }
    }
  }
}

}  // namespace

void run(const Kernels& kernels, const Threads& threads, const AttentionParams& params) {
  AttentionCall call(params);
  check_tables(call);
  thread_local Scratch waiting;
  Scratch staging;
  if (params.ring_table) call.staged = staging.take<Fp16>(params.tokens * call.exact_row);
  std::vector<AppendTask> appends = plan_append(call), late;
  if (writes_late(call, threads.count)) {
    late = appends;
    call.unwritten = waiting.take<float>(call.exact_row);
    for (AppendTask& task : appends) task.writes = false;
    for (AppendTask& task : late) task.stages = false;
  }
  run_tasks(threads, 2 * appends.size(), [&](int64_t i) { kernels.append(call, appends[i / 2], i % 2); });
  if (params.q && params.tokens) {
    const int64_t row_bytes = params.heads * params.value.dim * bytes_of(params.dtype);
    zero_padding(params.sequences, params.num_sequences, params.tokens, params.out, row_bytes);
    attend_all(kernels, threads, call, late);
  }
  if (params.ring_table && params.updates_ring) update_rings(call);
}

}  // namespace tllm
