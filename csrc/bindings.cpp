// The Python face of the CPU back end; backends/cpu.py is its only caller.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "model.h"

namespace nb = nanobind;
using namespace qspec;

namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Blob = Array<const uint8_t>;
using RunArgument = std::tuple<int, int, int, bool, Blob, Blob, Blob>;

template <class T>
std::vector<T> copy_of(const Array<const T>& array) {
  return {array.data(), array.data() + array.size()};
}

Bytes bytes_of(const Blob& blob) { return {reinterpret_cast<const char*>(blob.data()), blob.size()}; }

template <class T>
void read(nb::handle object, const char* name, T& field) {
  field = nb::cast<T>(object.attr(name));
}

// A view of the caller's array, never of a converted copy, so that it lasts for the pass.
template <class T>
void read(nb::handle object, const char* name, std::span<T>& field) {
  const nb::object value = object.attr(name);
  if (value.is_none()) return;
  const auto array = nb::cast<Array<T>>(value, false);
  field = {array.data(), array.size()};
}

std::vector<Segment> segments_of(const nb::list& objects) {
  std::vector<Segment> segments;
  segments.reserve(objects.size());
#define READ(object, target, field) read(object, #field, target.field)
  for (const nb::handle object : objects) {
    Segment& segment = segments.emplace_back();
    READ(object, segment, tokens), READ(object, segment, start), READ(object, segment, pages);
    READ(object, segment, outputs), READ(object, segment, targets), READ(object, segment, history);
    READ(object, segment, logprobs), READ(object, segment, prompt_logprobs);
    READ(object, segment, masks), READ(object, segment, blocks), READ(object, segment, tail);
    READ(object, segment, scores);
    const nb::object options = object.attr("sampling");
    Sampling& s = segment.sampling;
    READ(options, s, temperature), READ(options, s, top_k), READ(options, s, top_p);
    READ(options, s, min_p), READ(options, s, stream), READ(options, s, presence_penalty);
    READ(options, s, frequency_penalty), READ(options, s, repetition_penalty);
    READ(options, s, prompt_length), READ(options, s, logit_bias), READ(options, s, banned);
    READ(options, s, banned_until), READ(options, s, id_limit);
  }
#undef READ
  return segments;
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // A daemon thread may hold a model when Python exits.
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
    return names;
  });
  module.def("read_bandwidth", read_bandwidth, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<Model>(module, "Model")
      .def("__init__",
           [](Model* self, const std::string& isa, int threads, int vocab, int layers, int heads,
              int kv_heads, int head_dim, std::vector<int> widths, Array<const float> frequencies,
              float rotary_scale) {
             new (self) Model(isa, threads,
                              {vocab, layers, heads, kv_heads, head_dim, std::move(widths),
                               copy_of(frequencies), rotary_scale});
           })
      .def("add_weights",
           [](Model& model, const std::vector<RunArgument>& arguments, int outputs, bool gated) {
             std::vector<StoredRun> runs;
             for (const auto& [code, columns, group, wide, codes, scales, offsets] : arguments)
               runs.push_back({Code(code), columns, group, wide, bytes_of(codes), bytes_of(scales),
                               bytes_of(offsets)});
             nb::gil_scoped_release release;
             return model.add_weights(runs, outputs, gated);
           })
      .def("add_embed", &Model::add_embed)
      .def("add_linear",
           [](Model& model, int weights, int source, int target, int column, int epilogue,
              float eps, int hadamard, Array<const int32_t> permutation, Array<const float> gain,
              Array<const float> bias) {
             model.add_linear({weights, source, target, column, Epilogue(epilogue), eps, hadamard,
                               copy_of(permutation), copy_of(gain), copy_of(bias)});
           })
      .def("add_store_kv",
           [](Model& model, int layer, int source, Array<const float> query_norm,
              Array<const float> key_norm, float eps) {
             model.add_store_kv(layer, source, copy_of(query_norm), copy_of(key_norm), eps);
           })
      .def("add_attend", &Model::add_attend)
      .def("add_pick", &Model::add_pick)
      .def("share_threads", &Model::share_threads)
      .def("allocate_cache", &Model::allocate_cache)
      .def("weight_bytes", &Model::weight_bytes)
      .def(
          "cache",
          [](Model& model) {
            return nb::ndarray<nb::numpy, uint16_t>(model.cache().data(), {model.cache().size()});
          },
          nb::rv_policy::reference_internal)
      .def("logits",
           [](Model& model, const nb::list& objects, int bits) {
             const std::vector<Segment> segments = segments_of(objects);
             size_t rows;
             {
               nb::gil_scoped_release release;
               rows = model.forward(segments, bits);
             }
             const size_t vocab = model.vocab();
             float* copy = new float[rows * vocab + 1];
             const nb::capsule owner(copy, [](void* p) noexcept { delete[] static_cast<float*>(p); });
             for (size_t row = 0; row < rows; row++)
               std::copy_n(model.logits().data + row * model.logits().stride, vocab,
                           copy + row * vocab);
             return nb::ndarray<nb::numpy, float>(copy, {rows, vocab}, owner);
           })
      .def("run", [](Model& model, const nb::list& objects, int bits) {
        const std::vector<Segment> segments = segments_of(objects);
        std::vector<Choice> choices;
        {
          nb::gil_scoped_release release;
          model.forward(segments, bits);
          choices = model.sample(segments);
        }
        nb::list rows;
        for (const Choice& choice : choices)
          rows.append(nb::make_tuple(choice.token, choice.margin, choice.logprob, choice.top));
        return nb::make_tuple(rows, model.attention_seconds());
      });
}
