// Serves a Model over stdin and stdout, so that driver.py can test the kernels where Python
// cannot load them: under emulation and under sanitizers. Every value is a length, then bytes.
#include <cstdio>
#include <tuple>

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

template <class T>
T argument() {
  if constexpr (std::is_same_v<T, float>) return real();
  else if constexpr (std::is_integral_v<T>) return T(integer());
  else return list<typename T::value_type>();
}

template <class Result, class... T>
void call(Model& model, Result (Model::*method)(T...)) {
  // Braces fix the order in which arguments are read.
  const std::tuple<Model&, T...> arguments{model, argument<T>()...};
  if constexpr (std::is_void_v<Result>) std::apply(method, arguments);
  else reply(std::vector{std::apply(method, arguments)});
}

void define_weights(Model& model) {
  std::deque<std::vector<char>> arrays;
  const auto bytes = [&] { return Bytes(arrays.emplace_back(list<char>())); };
  std::vector<StoredRun> runs;
  for (int count = integer(); count; count--)
    runs.push_back({word(), integer(), integer(), integer(), bool(integer()),
                    bytes(), bytes(), bytes(), bytes(), bytes(), bytes(), bytes(), bytes(), bytes()});
  const int outputs = integer(), gated = integer(), whole = integer();
  reply(std::vector{model.define_weights(runs, outputs, gated, whole)});
}

void run_pass(Model& model) {
  const int bits = integer(), first_plane = integer(), choosing = integer();
  std::vector<Segment> segments(integer());
  std::deque<std::vector<int32_t>> arrays;
  std::deque<std::vector<float>> scores, inputs;
  for (Segment& s : segments) {
    for (auto* field : {&s.tokens, &s.pages, &s.window_pages, &s.targets, &s.history, &s.hints,
                        &s.sampling.banned})
      *field = list<int32_t>();
    for (auto* field : {&s.masks, &s.blocks, &s.shortlist})
      *field = arrays.emplace_back(list<int32_t>());
    s.input_hidden_states = inputs.emplace_back(list<float>());
    for (int* field : {&s.state, &s.committed, &s.restore}) *field = integer();
    s.output_hidden_states = integer(), s.drafting = integer();
    for (int count = integer(); count; count--) s.saves.push_back({integer(), integer()});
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
  const int rows = choosing ? 0 : model.forward(segments, bits, first_plane);
  const auto choices = choosing ? model.run(segments, bits, first_plane) : std::vector<Choice>();
  std::vector<float> logits;
  for (int row = 0; row < rows; row++) {
    const float* first = model.logits().data + row * model.logits().stride;
    logits.insert(logits.end(), first, first + model.vocab());
  }
  reply(logits);
  reply(Floats(model.hidden_states().begin(), model.hidden_states().end()));
  for (const auto& filled : scores) reply(filled);
  for (const Choice& choice : choices) {
    std::vector<float> fields{float(choice.token), choice.margin, choice.logprob, float(choice.rank)};
    for (const auto& [token, logprob] : choice.top) fields.insert(fields.end(), {float(token), logprob});
    reply(fields);
  }
}

}  // namespace

int main() {
  Model model{word(), integer(), list<int32_t>(), real()};
  for (std::string command; !(command = word()).empty();) {
#define METHOD(name) if (command == #name) call(model, &Model::name);
    QSPEC_PLAIN_METHODS(METHOD)
    if (command == "define_weights") define_weights(model);
    if (command == "fill_cache") std::ranges::fill(model.cache(), char(integer()));
    if (command == "pass") run_pass(model);
  }
}
