// Serves a Model over stdin and stdout, so that driver.py can test the kernels where Python
// cannot load them: under emulation and under sanitizers. Every value is a length, then bytes.
#include <cstdio>

#include "model.h"

using namespace qspec;

namespace {

template <class T>
std::vector<T> list() {
  uint64_t bytes;
  if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) return {};
  std::vector<T> values(bytes / sizeof(T));
  if (bytes && std::fread(values.data(), bytes, 1, stdin) != 1) std::abort();
  return values;
}
int integer() { return int(list<int64_t>().at(0)); }
float real() { return list<float>().at(0); }
std::string word() {
  const auto letters = list<char>();
  return {letters.begin(), letters.end()};
}

template <class T>
void reply(const std::vector<T>& values) {
  const uint64_t bytes = values.size() * sizeof(T);
  std::fwrite(&bytes, sizeof bytes, 1, stdout);
  if (bytes) std::fwrite(values.data(), bytes, 1, stdout);
  std::fflush(stdout);
}

void add_weights(Model& model) {
  std::deque<std::vector<char>> arrays;
  const auto bytes = [&] { return Bytes(arrays.emplace_back(list<char>())); };
  std::vector<StoredRun> runs;
  for (int count = integer(); count; count--)
    runs.push_back({Code(integer()), integer(), integer(), bool(integer()), bytes(), bytes(), bytes()});
  const int outputs = integer(), gated = integer();
  reply(std::vector{model.add_weights(runs, outputs, gated)});
}

void run_pass(Model& model) {
  const int bits = integer();
  std::vector<Segment> segments(integer());
  std::deque<std::vector<int32_t>> arrays;
  std::deque<std::vector<float>> scores;
  for (Segment& s : segments) {
    for (auto* field : {&s.tokens, &s.pages, &s.targets, &s.history, &s.sampling.banned})
      *field = list<int32_t>();
    for (auto* field : {&s.masks, &s.blocks}) *field = arrays.emplace_back(list<int32_t>());
    s.scores = scores.emplace_back(integer());
    Sampling& o = s.sampling;
    for (int* field : {&s.start, &s.outputs, &s.logprobs, &s.prompt_logprobs, &s.tail, &o.top_k,
                       &o.prompt_length, &o.banned_until, &o.id_limit})
      *field = integer();
    for (float* field : {&o.temperature, &o.top_p, &o.min_p, &o.presence_penalty,
                         &o.frequency_penalty, &o.repetition_penalty})
      *field = real();
    o.stream = list<uint64_t>().at(0);
    for (int count = integer(); count; count--) o.logit_bias.push_back({integer(), real()});
  }
  const int rows = model.forward(segments, bits);
  std::vector<float> logits;
  for (int row = 0; row < rows; row++) {
    const float* first = model.logits().data + row * model.logits().stride;
    logits.insert(logits.end(), first, first + model.vocab());
  }
  reply(logits);
  for (const auto& filled : scores) reply(filled);
  for (const Choice& choice : model.sample(segments)) {
    std::vector<float> fields{float(choice.token), choice.margin, choice.logprob};
    for (const auto& [token, logprob] : choice.top) fields.insert(fields.end(), {float(token), logprob});
    reply(fields);
  }
}

}  // namespace

// Braces fix the order in which arguments are read.
int main() {
  const std::string isa = word();
  const int threads = integer();
  Model model(isa, threads,
              {integer(), integer(), integer(), integer(), integer(), list<int>(), list<float>(), real()});
  for (std::string command; !(command = word()).empty();) {
    if (command == "add_weights") {
      add_weights(model);
    } else if (command == "add_embed") {
      const int a[] = {integer(), integer()};
      model.add_embed(a[0], a[1]);
    } else if (command == "add_linear") {
      model.add_linear({integer(), integer(), integer(), integer(), Epilogue(integer()), real(),
                        integer(), list<int32_t>(), list<float>(), list<float>()});
    } else if (command == "add_store_kv") {
      const int a[] = {integer(), integer()};
      const std::vector<float> norms[] = {list<float>(), list<float>()};
      model.add_store_kv(a[0], a[1], norms[0], norms[1], real());
    } else if (command == "add_attend") {
      const int a[] = {integer(), integer(), integer(), integer()};
      model.add_attend(a[0], a[1], a[2], a[3]);
    } else if (command == "add_pick") {
      model.add_pick(list<int>());
    } else if (command == "allocate_cache") {
      model.allocate_cache(integer());
    } else if (command == "fill_cache") {
      std::fill(model.cache().begin(), model.cache().end(), uint16_t(integer()));
    } else {
      run_pass(model);
    }
  }
}
