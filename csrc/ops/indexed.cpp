// Attention over the tokens that an indexer chooses. A row that has no more than the budget attends
// as in any other model. Each later row reads only the pages that hold its own choice.
#include <bit>

#include "../indexer.h"
#include "../model.h"
#include "../require.h"

namespace qspec {

struct Model::Indexing {
  int cache, source, rope;
  Indexer indexer;
};

int Model::define_indexer(int cache, int source, int count, int rope, int block, int budget,
                          Floats query_norm, Floats key_norm) {
  const Heads heads = heads_of(cache, count);
  const CacheShape& shape = cache_shapes_[cache];
  require(shape.kv_heads == 1 && shape.bits == 16 && !shape.window,
          "an indexer's cache has one head of 16 bits, and no window");
  require_width(source, (count + 1) * heads.dim);
  require(rope >= 0 && rope < int(ropes_.size()), "no such rotation");
  const Rope& own = ropes_[rope];
  const auto rotation_at = [&own](int position, float* to) { own.rotation_at(position, to); };
  const Indexer::Settings settings{count, heads.dim, block,      budget,   2 * int(own.frequencies.size()),
                                   eps_,  own.scale, query_norm, key_norm, rotation_at};
  indexings_.emplace_back(new Indexing{cache, source, rope, Indexer(kernels_, settings)});
  return int(indexings_.size()) - 1;
}

void Model::attend_indexed(int index, int cache, const AttendJob& common, Rows qkv, Rows target) {
  Indexing& at = *indexings_[index];
  const HeadCache keys = cache_->head(at.cache, 0);
  at.indexer.store(*pool_, parts_, keys, rows_of(at.source));
  std::vector<ChosenTokens> choices;
  std::vector<Part> unlimited;
  std::deque<Segment> beginnings;
  for (const Part& part : parts_) {
    const int rows = at.indexer.choose(*pool_, part, cache_->listed(*part.segment, cache, 0), keys,
                                       rows_of(at.source), rotations(ropes_[at.rope]), choices);
    if (rows == part.rows) {
      unlimited.push_back(part);
    } else if (rows) {
      Segment& beginning = beginnings.emplace_back(*part.segment);
      beginning.tokens.resize(rows);
      beginning.scores = {};
      unlimited.push_back({&beginning, part.first_row, rows});
    }
  }
  cache_->attend(unlimited, cache, common, true, qkv, target);
  cache_->attend_chosen(choices, cache, common, qkv, target);
}

void Cache::attend_chosen(const std::vector<ChosenTokens>& choices, int cache,
                          const AttendJob& common, Rows qkv, Rows target) {
  const int kv_heads = common.heads.kv_count, group = common.heads.count / kv_heads;
  jobs_.clear();
  // Head by head, since neighbouring rows choose many of the same pages.
  for (int kv_head = 0; kv_head < kv_heads; kv_head++)
    for (const ChosenTokens& choice : choices) {
      const Segment& segment = *choice.segment;
      AttendJob& job = jobs_.emplace_back(common);
      job.cache = head(cache, kv_head);
      job.queries = qkv.from(choice.row, kv_head * group * common.heads.dim);
      job.target = target.from(choice.row, kv_head * group * common.heads.dim);
      job.query_count = group;
      job.start = choice.position;
      job.pages = segment.pages.data();
      job.blocks = choice.pages.data();
      job.block_count = int(choice.pages.size()) - 1;
      job.tail = choice.pages.back();
      job.visible = choice.visible.data();
      job.span_count = job.block_count / kSpanPages + 1;
      job.last_head = true;  // No other head's list follows this one.
      if (segment.scores.empty() || choice.position + 1 < segment.end()) continue;
      // A page's score is how many of its tokens the last row chose.
      float* scores = &segment.scores[(size_t(cache) * most_heads_ + kv_head) * segment.page_count()];
      for (size_t i = 0; i < choice.pages.size(); i++)
        scores[choice.pages[i]] = float(std::popcount(choice.visible[i]));
    }
  run_jobs();
}

}  // namespace qspec
