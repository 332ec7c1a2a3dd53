// The ops that change, move or drop rows one by one.
#include <cmath>
#include <numeric>

#include "../model.h"
#include "../require.h"

namespace qspec {

void Model::add_hidden_states_in(int target) {
  require(!picked_ && !input_width_, "hidden states come in once, before rows are picked");
  input_width_ = width_of(target);
  ops_.push_back([=, this] {
    for (const Part& part : parts_)
      for (int row = 0; row < part.rows; row++)
        std::copy_n(&part.segment->input_hidden_states[size_t(row) * input_width_], input_width_,
                    rows_of(target)[part.first_row + row]);
  });
}

void Model::add_norm(int source, int target, int epilogue, Floats weight) {
  const int width = width_of(source), group = int(weight.size());
  require(group && width % group == 0 && source != target, "a norm's weight must divide its row");
  require_width(target, width);
  ops_.push_back([=, this] {
    const Rows from = rows_of(source), to = rows_of(target);
    for_rows([&](int row) {
      for (int i = 0; i < width; i += group)
        kernels_.norm(from[row] + i, weight.data(), group, eps_, Epilogue(epilogue), to[row] + i);
    });
  });
}

void Model::add_gate(int source, int target, int activation) {
  const int width = width_of(target), count = std::min(width_of(source), width);
  require(width % count == 0, "gates must divide their row");
  const bool one_gate = count < width;  // Each call of the kernel then takes the columns of one.
  const int step = one_gate ? width / count : width;
  ops_.push_back([=, this] {
    const Rows gates = rows_of(source), rows = rows_of(target);
    for_rows([&](int row) {
      for (int i = 0; i < width; i += step)
        kernels_.gate(gates[row] + i / step, one_gate, Activation(activation), step, rows[row] + i);
    });
  });
}

void Model::add_scale(int target, float factor) {
  ops_.push_back([=, this, width = width_of(target)] {
    const Rows rows = rows_of(target);
    for_rows([&](int row) {
      for (float& value : std::span(rows[row], width)) value *= factor;
    });
  });
}

void Model::add_scale_by_position(int target, int columns, float gain, int step) {
  require(columns >= 0 && step > 0, "bad scaling by position");
  require_width(target, columns);
  ops_.push_back([=, this] {
    for (const Part& part : parts_)
      for (int row = std::max(step - part.start(), 0); row < part.rows; row++) {
        const float factor = float(1 + gain * log1p_of((part.start() + row) / step));
        for (float& value : std::span(rows_of(target)[part.first_row + row], columns)) value *= factor;
      }
  });
}

void Model::add_soft_cap(int target, float cap) {
  constexpr int kChunk = 1 << 14;  // One row of logits is long enough to share out.
  const int width = width_of(target), chunks = (width + kChunk - 1) / kChunk;
  ops_.push_back([=, this] {
    const Rows rows = rows_of(target);
    pool_->for_each(rows_ * chunks, [&](int item, int) {
      const int first = item % chunks * kChunk;
      kernels_.soft_cap(cap, std::min(width - first, int(kChunk)), rows[item / chunks] + first);
    });
  });
}

void Model::add_gather(int target, Integers spans) {
  require(spans.size() % 3 == 0, "a span is three numbers");
  int total = 0;
  for (size_t i = 0; i < spans.size(); i += 3) {
    const int first = spans[i + 1], columns = spans[i + 2];
    require(spans[i] != target && first >= 0 && first <= kMaxWidth && columns >= 0 &&
                columns <= kMaxWidth,
            "bad span");
    require_width(spans[i], first + columns);
    require_width(target, total += columns);
  }
  ops_.push_back([=, this] {
    for_rows([&](int row) {
      float* to = rows_of(target)[row];
      for (size_t i = 0; i < spans.size(); i += 3)
        to = std::copy_n(rows_of(spans[i])[row] + spans[i + 1], spans[i + 2], to);
    });
  });
}

void Model::add_scatter(int source, int target, Integers ids) {
  const int width = width_of(target);
  require(source != target && int(ids.size()) == width_of(source), "each column needs an id");
  for (const int32_t id : ids) require(id >= 0 && id < width, "an id is outside the vocabulary");
  ops_.push_back([=, this] {
    for_rows([&](int row) {
      const float* from = rows_of(source)[row];
      float* to = rows_of(target)[row];
      std::fill_n(to, width, -INFINITY);
      for (const int32_t id : ids) to[id] = *from++;
    });
  });
}

void Model::add_boost(int source, int target) {
  require_width(source, 2);
  require_width(target, vocab());
  ops_.push_back([=, this] {
    for (const Part& part : parts_)
      for (int i = 0; i < part.rows; i++) {
        const int32_t hint = part.segment->hint(part.start() + i);
        if (hint == kNoHint) continue;
        const float* boost = rows_of(source)[part.first_row + i];
        float& logit = rows_of(target)[part.first_row + i][hint];
        logit = std::max(logit + boost[0], boost[1]);
      }
  });
}

void Model::keep_rows(const Integers& buffers, bool with_hidden) {
  const int before = rows_;
  rows_ = 0;
  for (Part& part : parts_) {
    const bool whole = with_hidden && part.segment->output_hidden_states;
    const int kept = whole ? part.rows : part.segment->outputs;
    const int first = part.first_row + part.rows - kept;
    for (const int buffer : buffers) {
      const Rows rows = rows_of(buffer);
      if (first != rows_) std::memmove(rows[rows_], rows[first], kept * rows.stride * sizeof(float));
    }
    part = {part.segment, rows_, kept};
    rows_ += kept;
  }
  for (Rope& rope : ropes_) rope.current &= rows_ == before;
}

void Model::add_pick(Integers buffers) {
  require(!picked_, "rows are picked once");
  for (const int buffer : buffers) width_of(buffer);
  picked_ = true;
  ops_.push_back([=, this] { keep_rows(buffers, true); });
}

void Model::add_hidden_states_out(int source, Floats norm, Integers buffers) {
  require(norm.empty() || int(norm.size()) == width_of(source), "a norm does not fit its row");
  for (const int buffer : buffers) width_of(buffer);
  const auto makes_logits = [](const Linear& linear) { return linear.target == kLogits; };
  require(picked_ && std::ranges::none_of(linears_, makes_logits) &&
              !std::ranges::count(buffers, kLogits),
          "hidden states go out after rows are picked, and before the logits are made");
  outputs_hidden_states_ = true;
  Integers all(widths_.size());
  std::iota(all.begin(), all.end(), 0);
  std::erase(all, kLogits);
  ops_.push_back([=, this] {
    for (const Part& part : parts_)
      for (int row = 0; part.segment->output_hidden_states && row < part.rows; row++)
        for (const int buffer : buffers) {
          const float* from = rows_of(buffer)[part.first_row + row];
          const int width = widths_[buffer];
          float* to = &*hidden_states_.insert(hidden_states_.end(), from, from + width);
          if (buffer == source && !norm.empty())
            kernels_.norm(from, norm.data(), width, eps_, Epilogue::kStore, to);
        }
    keep_rows(all, false);
  });
}

}  // namespace qspec
