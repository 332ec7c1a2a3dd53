// Rows are grouped by expert, so that each expert's weights are read once a pass. A row's products
// do not depend on its group, and its experts' outputs are added in the order of their scores.
#include <numeric>

#include "../model.h"
#include "../require.h"

namespace qspec {
namespace {

constexpr int kSteps = 3;  // Gate, up and down.
constexpr float kSigmoidSumEps = 1e-6f;

}  // namespace

// A visit is one row at one of its experts. They are numbered expert by expert.
struct Model::Experts {
  int count, scores, target, active;
  bool among_chosen, sigmoid;
  Epilogue epilogue;
  Floats scales, choice_bias;
  std::vector<const Linear*> linears{};  // [expert][step]

  Integers chosen{}, visits{};    // [row][rank]
  Floats shares{};                // [row][rank]
  Floats sigmoids{};              // [row][expert]
  Integers firsts{};              // The first visit of each expert, and then the number of all.
  Integers rows{}, owners{};      // By visit.
  std::vector<LinearJob> jobs{};  // By expert.
  Integers busy{};                // The experts that have visits.
};

void Model::add_experts(int scores, int target, int active, bool among_chosen, bool sigmoid,
                        int epilogue, Floats scales, Floats choice_bias, Integers linears) {
  const int count = width_of(scores);
  require(active > 0 && active <= count && int(linears.size()) == kSteps * count &&
              int(scales.size()) == count && (choice_bias.empty() || int(choice_bias.size()) == count),
          "experts must match their scores");
  const Linear &gate = linear_at(linears[0]), &down = linear_at(linears[kSteps - 1]);
  const int inner = width_of(gate.target), width = width_of(down.target);
  require_width(target, width);
  choice_bias.resize(count);
  const auto experts = std::make_shared<Experts>(
      Experts{count, scores, target, active, among_chosen, sigmoid, Epilogue(epilogue),
              std::move(scales), std::move(choice_bias)});
  for (int i = 0; i < kSteps * count; i++) {
    const Linear* linear = i % kSteps == 1 && linears[i] < 0 ? nullptr : &linear_at(linears[i]);
    const bool last = i % kSteps == kSteps - 1;
    require(!linear || (linear->source == (last ? gate.target : gate.source) &&
                        linear->target == (last ? down.target : gate.target)),
            "experts must all use the same buffers");
    experts->linears.push_back(linear);
  }
  experts->jobs.resize(count);
  ops_.push_back([this, experts, source = gate.source, inner, width] {
    if (!rows_) return;
    route(*experts);
    const size_t visits = experts->rows.size();
    const size_t inner_stride = round_up(inner, 32) + 16, stride = round_up(width, 32) + 16;
    const Rows inners{expert_rows_.reserve(visits * (inner_stride + stride)), inner_stride};
    const Rows outputs{inners[visits], stride};
    run_experts(*experts, 0, rows_of(source), inners);
    run_experts(*experts, 1, rows_of(source), inners);
    run_experts(*experts, 2, inners, outputs);
    mix_experts(*experts, outputs);
  });
}

void Model::route(Experts& e) {
  const size_t visits = size_t(rows_) * e.active;
  for (Integers* list : {&e.chosen, &e.visits, &e.rows, &e.owners}) list->resize(visits);
  e.shares.resize(visits);
  if (e.sigmoid) e.sigmoids.assign(size_t(rows_) * e.count, 1.0f);
  const Rows all = rows_of(e.scores);
  for_rows([&](int row) {
    const float* scores = all[row];
    if (e.sigmoid) {
      float* sigmoids = &e.sigmoids[size_t(row) * e.count];
      kernels_.gate(scores, false, Activation::kSigmoid, e.count, sigmoids);
      scores = sigmoids;
    }
    const auto merit = [&](int expert) { return scores[expert] + e.choice_bias[expert]; };
    int32_t* chosen = &e.chosen[size_t(row) * e.active];
    // An insertion sort of the best. Of equal scores the first wins, and NaN never moves up.
    for (int expert = 0; expert < e.count; expert++) {
      int rank = std::min(expert, e.active);
      for (; rank && merit(expert) > merit(chosen[rank - 1]); rank--)
        if (rank < e.active) chosen[rank] = chosen[rank - 1];
      if (rank < e.active) chosen[rank] = expert;
    }
    const auto weight = [&](int expert) {
      return e.sigmoid ? scores[expert] : float(exp_of(scores[expert] - scores[chosen[0]]));
    };
    const int summed = e.among_chosen ? e.active : e.sigmoid ? 0 : e.count;
    float total = 0;
    for (int i = 0; i < summed; i++) total += weight(e.among_chosen ? chosen[i] : i);
    if (e.sigmoid) total = summed ? total + kSigmoidSumEps : 1;
    for (int rank = 0; rank < e.active; rank++)
      e.shares[size_t(row) * e.active + rank] = weight(chosen[rank]) / total * e.scales[chosen[rank]];
  });

  // Counted two places on, the starts end up in place once each has been moved to its end.
  e.firsts.assign(e.count + 2, 0);
  for (const int32_t expert : e.chosen) e.firsts[expert + 2]++;
  std::partial_sum(e.firsts.begin(), e.firsts.end(), e.firsts.begin());
  for (size_t i = 0; i < visits; i++) {
    const int visit = e.visits[i] = e.firsts[e.chosen[i] + 1]++;
    e.rows[visit] = int(i / e.active);
    e.owners[visit] = e.chosen[i];
  }
}

void Model::run_experts(Experts& e, int step, Rows source, Rows target) {
  e.busy.clear();
  size_t row_bytes = 0, inputs = 0;
  int tiles = 0;
  for (int expert = 0; expert < e.count; expert++) {
    if (e.firsts[expert] == e.firsts[expert + 1]) continue;
    if (const Linear* linear = e.linears[expert * kSteps + step]) {
      const Packed& packed = linear->weights->packed();
      e.busy.push_back(expert);
      row_bytes = std::max(row_bytes, packed.row_bytes);
      inputs = std::max(inputs, size_t(packed.inputs));
      tiles = std::max(tiles, packed.tiles);
    }
  }
  if (e.busy.empty()) return;
  char* prepared = prepared_.reserve(e.rows.size() * row_bytes);
  float* scratch = row_scratch_.reserve(inputs * pool_->size());
  for (const int expert : e.busy) {
    const int first = e.firsts[expert];
    const bool by_visit = step == kSteps - 1;
    LinearJob& job = e.jobs[expert] = job_of(*e.linears[expert * kSteps + step], bits_, first_plane_);
    job.rows = e.firsts[expert + 1] - first;
    job.row_groups = (job.rows + kernels_.linear.tile_rows - 1) / kernels_.linear.tile_rows;
    job.source = by_visit ? source.from(first) : source;
    job.source_rows = by_visit ? nullptr : &e.rows[first];
    job.target = target.from(first);
    job.prepared = prepared + first * row_bytes;
  }
  pool_->for_each(int(e.rows.size()), [&](int visit, int thread) {
    const int expert = e.owners[visit];
    if (e.linears[expert * kSteps + step])
      kernels_.linear.prepare(e.jobs[expert], visit - e.firsts[expert], scratch + inputs * thread);
  });
  pool_->for_each(int(e.busy.size()) * tiles, [&](int item, int) {
    const LinearJob& job = e.jobs[e.busy[item / tiles]];
    if (item % tiles < job.weights.tiles) kernels_.linear.multiply(job, item % tiles);
  });
}

void Model::mix_experts(const Experts& e, Rows outputs) {
  const Rows target = rows_of(e.target);
  const int width = widths_[e.linears[kSteps - 1]->target];
  for_rows([&](int row) {
    float* __restrict sum = target[row];
    if (e.epilogue != Epilogue::kAdd) std::fill_n(sum, width, 0.0f);
    for (size_t i = size_t(row) * e.active; i < size_t(row + 1) * e.active; i++) {
      const float *__restrict output = outputs[e.visits[i]], share = e.shares[i];
      for (int column = 0; column < width; column++) sum[column] += share * output[column];
    }
  });
}

}  // namespace qspec
