// The short convolution. Its state is a ring of past inputs by position, so a rejected draft
// is simply written over. Each channel adds its taps in order, which no vector width changes.
#include "../model.h"
#include "../require.h"

namespace qspec {
namespace {

constexpr int kMaxTaps = 64, kMaxDilation = 64;
// A thread takes this many channels through all rows, while their ring stays in the L1 cache.
constexpr int kBlock = 256;

// One block of a layer's channels.
struct Block {
  int taps, dilation, width;
  bool gated;
  int first = 0, columns = 0;
  const float *weights = nullptr, *bias = nullptr;  // [tap][kBlock] and [kBlock]

  int reach() const { return (taps - 1) * dilation; }
  int ring_rows() const { return kUncommittedRows + reach() + 1; }
  float* at(float* ring, int position) const {
    return ring + (size_t(first) * ring_rows() + size_t(position % ring_rows()) * kBlock);
  }

  // Copies the inputs that the row at `position` still reads.
  void copy_past(float* from, float* to, int position) const {
    for (int past = std::max(position - reach(), 0); past < position; past++)
      std::copy_n(at(from, past), columns, at(to, past));
  }

  void advance(float* ring, int position, const float* source, float* __restrict out) const {
    float* __restrict input = at(ring, position);
    if (gated)
      for (int c = 0; c < columns; c++) input[c] = source[c] * source[2 * width + c];
    else
      std::copy_n(source, columns, input);
    std::copy_n(bias, columns, out);
    for (int tap = 0, read = position - reach(); tap < taps; tap++, read += dilation) {
      if (read < 0) continue;
      const float *past = at(ring, read), *weight = weights + tap * kBlock;
      for (int c = 0; c < columns; c++) out[c] += weight[c] * past[c];
    }
    if (gated)
      for (int c = 0; c < columns; c++) out[c] *= source[width + c];
  }
};

}  // namespace

void Model::add_short_conv(int source, int target, int dilation, bool gated, Floats weights,
                           Floats bias) {
  const int width = width_of(target), taps = int(weights.size() / width);
  require(!picked_ && !cache_ && source != target, "a convolution needs a state and every row");
  require(taps > 0 && taps <= kMaxTaps && weights.size() == size_t(taps) * width &&
              (bias.empty() || int(bias.size()) == width),
          "a convolution's vectors do not match its width");
  require(dilation > 0 && dilation <= kMaxDilation, "bad dilation");
  require_width(source, gated ? 3 * width : width);
  const Block shape{taps, dilation, width, gated};
  bias.resize(width);
  const int blocks = (width + kBlock - 1) / kBlock, ring = int(ring_sizes_.size());
  ring_sizes_.push_back(size_t(blocks) * shape.ring_rows() * kBlock);
  Floats arranged(size_t(blocks) * taps * kBlock);
  for (size_t c = 0; c < size_t(width); c++)
    for (int tap = 0; tap < taps; tap++)
      arranged[(c / kBlock * taps + tap) * kBlock + c % kBlock] = weights[c * taps + tap];

  ops_.push_back([=, this, arranged = std::move(arranged)] {
    const Rows from = rows_of(source), to = rows_of(target);
    pool_->for_each(int(parts_.size()) * blocks, [&](int item, int) {
      const Part& part = parts_[item / blocks];
      const Segment& segment = *part.segment;
      const int first = item % blocks * kBlock;
      Block block = shape;
      block.first = first, block.columns = std::min(width - first, int(kBlock));
      block.weights = &arranged[size_t(first) * taps], block.bias = &bias[first];
      float* own = states_->ring(segment.state, ring);
      int position = segment.start;
      if (segment.restore >= 0) block.copy_past(states_->ring(segment.restore, ring), own, position);
      const auto run_to = [&](int end) {
        for (; position < end; position++) {
          const int row = part.first_row + position - segment.start;
          block.advance(own, position, from[row] + first, to[row] + first);
        }
      };
      for (const auto& [saved_at, slot] : segment.saves) {
        run_to(saved_at);
        block.copy_past(own, states_->ring(slot, ring), saved_at);
      }
      run_to(segment.end());
    });
  });
}

}  // namespace qspec
