#include "kernels/kernels.h"

namespace tllm {
namespace {

// The table changes with every call and decides addresses.
void check_table(const StateParams& p) {
  int64_t next_token = 0;
  for (const StateRow* s = p.table; s != p.table + p.num_sequences; ++s) {
    if (s->new_tokens == 0) continue;
    if (s->new_tokens < 0 || s->token_start < next_token || s->new_tokens > p.tokens - s->token_start) {
      throw std::invalid_argument("a sequence has tokens that overlap another's or lie outside the inputs");
    }
    if (s->slot < 0 || s->slot >= p.slots) throw std::invalid_argument("a sequence names a slot outside the pool");
    if (s->accepted < 0 || s->accepted > p.max_drafts || s->drafts < 0 ||
        s->drafts > std::min<int64_t>(p.max_drafts, s->new_tokens)) {
      throw std::invalid_argument("a sequence has more drafts than its slot holds");
    }
    next_token = s->token_start + s->new_tokens;
  }
}

// Calls task(p, sequence, part) for each of a sequence's `parts`.
template <class Params>
void for_each_part(const Threads& threads, const Params& p, int64_t parts,
                   void (*task)(const Params&, const StateRow&, int64_t)) {
  check_table(p);
  zero_padding(p.table, p.num_sequences, p.tokens, p.out, p.width * bytes_of(p.dtype));
  run_tasks(threads, p.num_sequences * parts, [&](int64_t i) {
    if (const StateRow& s = p.table[i / parts]; s.new_tokens) task(p, s, i % parts);
  });
}

}  // namespace

void run(const Kernels& kernels, const Threads& threads, const ConvParams& p) {
  for_each_part(threads, p, ceil_div(p.width, kConvChannels), kernels.conv);
}

void run(const Kernels& kernels, const Threads& threads, const ScanParams& p) {
  for_each_part(threads, p, p.heads, kernels.scan);
}

}  // namespace tllm
