// The gated delta net, for one sequence and key head. Prefill, verify rows and decoding all take
// the same steps one position at a time, so a state has the same bits however it was reached.

constexpr int kBlockColumns = kDeltaVectors * kLanes;
constexpr float kLengthEps = 1e-6f;
// A state that has faded by more is dropped, which keeps slow denormals out of it.
constexpr float kLeastDecay = 1e-18f;

// One position's change to a head's state, S = decay * S + key' * change, as it waits uncommitted.
struct Update {
  float *key, *change, *decay;
};

QSPEC_INLINE Update update_of(const DeltaJob& job, int head, int position) {
  const DeltaLayout& at = job.layout;
  float* key = job.memory + at.updates_at +
               (head * kUncommittedRows + position % kUncommittedRows) * at.update_size;
  return {key, key + at.padded_keys, key + at.padded_keys + at.padded_values};
}

QSPEC_INLINE float* ring_row(const DeltaJob& job, int position) {
  return job.memory + job.layout.ring_at + position % job.layout.ring_rows * job.layout.channels;
}

// This key head's part of the convolution's input at any position that can still matter.
void gather_input(const DeltaJob& job, int position, float* to) {
  const DeltaLayout& at = job.layout;
  if (position >= 0 && position < job.start) {
    __builtin_memcpy(to, ring_row(job, position), 4 * at.channels);
    return;
  }
  __builtin_memset(to, 0, 4 * at.channels);
  if (position < 0) return;
  const float* row = job.source[position - job.start];
  for (int part = 0; part < 2; part++, row += at.key_heads * at.key_dim, to += at.padded_keys)
    __builtin_memcpy(to, row + job.key_head * at.key_dim, 4 * at.key_dim);
  for (int head = 0; head < at.group; head++, to += at.padded_values)
    __builtin_memcpy(to, row + (job.key_head * at.group + head) * at.value_dim, 4 * at.value_dim);
}

// Leaves each row's query, key and values in `rows`, which has room for the earlier inputs too.
void convolve(const DeltaJob& job, int first, int count, float* rows) {
  const DeltaLayout& at = job.layout;
  for (int i = 0; i < count + at.taps - 1; i++)
    gather_input(job, first - at.taps + 1 + i, rows + i * at.channels);
  for (float* row = rows; row < rows + count * at.channels; row += at.channels) {
    for (int c = 0; c < at.channels; c += kLanes) {
      F sum{};
      for (int offset = c; offset < at.taps * at.channels; offset += at.channels)
        sum = fused(load<F>(row + offset), load<F>(job.taps + offset), sum);
      store(row + c, activate(Activation::kSilu, sum));
    }
    for (float* x = row; x < row + 2 * at.padded_keys; x += at.padded_keys) {
      float factor = 1.0f / __builtin_sqrtf(sum_of_squares(x, at.padded_keys) + kLengthEps);
      if (x == row) factor /= __builtin_sqrtf(float(at.key_dim));
      for (int i = 0; i < at.padded_keys; i += kLanes) store(x + i, load<F>(x + i) * factor);
    }
  }
}

// Changes one block of columns of a state. With a query, also reads the new state by it.
template <bool Read>
QSPEC_INLINE void apply_update(float* block, int key_dim, const float* key, const float* change,
                               float decay, const float* query, float* out) {
  F changes[kDeltaVectors], sums[kDeltaVectors] = {};
  QSPEC_UNROLL
  for (int v = 0; v < kDeltaVectors; v++) changes[v] = load<F>(change + v * kLanes);
  for (int i = 0; i < key_dim; i++, block += kBlockColumns) {
    const F factor = splat(key[i]), asked = Read ? splat(query[i]) : F{};
    QSPEC_UNROLL
    for (int v = 0; v < kDeltaVectors; v++) {
      const F next = fused(factor, changes[v], load<F>(block + v * kLanes) * decay);
      store(block + v * kLanes, next);
      if constexpr (Read) sums[v] = fused(asked, next, sums[v]);
    }
  }
  QSPEC_UNROLL
  for (int v = 0; Read && v < kDeltaVectors; v++) store(out + v * kLanes, sums[v]);
}

// Turns a block of `values` into the change that moves what the key recalls towards them.
QSPEC_INLINE void find_change(const float* block, int key_dim, const float* key, float decay,
                              float strength, float* values, const float* next_block) {
  F recalled[kDeltaVectors] = {};
  for (int i = 0; i < key_dim; i++, block += kBlockColumns) {
    for (int line = 0; next_block && line < kBlockColumns; line += 16)
      __builtin_prefetch(next_block + i * kBlockColumns + line);
    QSPEC_UNROLL
    for (int v = 0; v < kDeltaVectors; v++)
      recalled[v] = fused(splat(key[i]), load<F>(block + v * kLanes), recalled[v]);
  }
  QSPEC_UNROLL
  for (int v = 0; v < kDeltaVectors; v++)
    store(values + v * kLanes, (load<F>(values + v * kLanes) - recalled[v] * decay) * strength);
}

void replay(const DeltaJob& job, int head, float* state, int first, int count) {
  const DeltaLayout& at = job.layout;
  for (int column = 0; column < at.padded_values; column += kBlockColumns)
    for (int position = first; position < first + count; position++) {
      const Update update = update_of(job, head, position);
      apply_update<false>(state + column * at.key_dim, at.key_dim, update.key,
                          update.change + column, *update.decay, nullptr, nullptr);
    }
}

void advance_head(const DeltaJob& job, int head, float* state, int first, int count, float* rows,
                  float* outputs) {
  const DeltaLayout& at = job.layout;
  const int heads = at.key_heads * at.group, index = job.key_head * at.group + head;
  const int key_at = at.padded_keys, values_at = 2 * at.padded_keys + head * at.padded_values;
  float strengths[kDeltaRows], decays[kDeltaRows];
  for (int r = 0; r < count; r++) {
    const float* rates = job.rates[first - job.start + r];
    strengths[r] = float(sigmoid_of(rates[index]));
    const float x = rates[heads + index] + job.decay_biases[index];
    const double softplus = greater(x, 0.0f) + log1p_of(exp_of(-__builtin_fabsf(x)));
    const float decay = float(exp_of(-job.decay_rates[index] * softplus));
    decays[r] = decay < kLeastDecay ? 0.0f : decay;
  }
  for (int column = 0; column < at.padded_values; column += kBlockColumns) {
    float* block = state + column * at.key_dim;
    for (int r = 0; r < count; r++) {
      float *row = rows + r * at.channels, *change = row + values_at + column;
      const float* next_block = r ? nullptr : block + kBlockColumns * at.key_dim;
      find_change(block, at.key_dim, row + key_at, decays[r], strengths[r], change, next_block);
      apply_update<true>(block, at.key_dim, row + key_at, change, decays[r], row,
                         outputs + r * at.padded_values + column);
    }
  }
  const int gates_at = 2 * at.key_heads * at.key_dim + (heads + index) * at.value_dim;
  for (int r = 0; r < count; r++) {
    const size_t row = first - job.start + r;
    float* out = job.target[row] + index * at.value_dim;
    norm(outputs + r * at.padded_values, job.norm, at.value_dim, job.eps, Epilogue::kStore, out);
    gate(job.source[row] + gates_at, false, job.gate, at.value_dim, out);
    if (first < job.committed) continue;
    const Update update = update_of(job, head, first + r);
    __builtin_memcpy(update.key, rows + r * at.channels + key_at, 4 * at.padded_keys);
    __builtin_memcpy(update.change, rows + r * at.channels + values_at, 4 * at.padded_values);
    *update.decay = decays[r];
  }
}

void delta(const DeltaJob& job) {
  const DeltaLayout& at = job.layout;
  float *states = job.memory, *copies = job.scratch, *outputs = copies + at.group * at.state_size;
  float* rows = outputs + kDeltaRows * at.padded_values;
  for (int first = job.folded, last; first < job.end; first = last) {
    last = lesser(first + kDeltaRows, first < job.start ? job.start : job.end);
    if (first < job.committed) last = lesser(last, job.committed);
    if (first == job.committed) {  // What follows may be rejected, so it goes into a copy.
      __builtin_memcpy(copies, states, 4 * at.group * at.state_size);
      states = copies;
    }
    if (first >= job.start) convolve(job, first, last - first, rows);
    for (int head = 0; head < at.group; head++) {
      float* state = states + head * at.state_size;
      if (first < job.start) replay(job, head, state, first, last - first);
      else advance_head(job, head, state, first, last - first, rows, outputs);
    }
  }
  for (int position = greater(job.start, job.end - at.ring_rows); position < job.end; position++)
    gather_input(job, position, ring_row(job, position));
}
