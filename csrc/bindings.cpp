// The Python face of the CPU back end; backends/cpu/backend.py is its only caller.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "model.h"
#include "require.h"

namespace nb = nanobind;
using namespace qspec;

namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Blob = Array<const uint8_t>;
using RunArgument = std::tuple<std::string, int, int, int, bool, std::array<Blob, 9>>;

// How an argument of a Model's method comes from Python: lists of numbers come as arrays.
template <class T>
struct Argument {
  using Type = T;
  static T from(T value) { return value; }
};
template <class T>
struct Argument<std::vector<T>> {
  using Type = Array<const T>;
  static std::vector<T> from(const Type& array) { return {array.data(), array.data() + array.size()}; }
};

template <class Result, class... T>
auto with_arrays(Result (Model::*method)(T...)) {
  return [method](Model& model, typename Argument<T>::Type... arguments) {
    return (model.*method)(Argument<T>::from(arguments)...);
  };
}

nb::ndarray<nb::numpy, float> copy_rows(Rows rows, size_t count, size_t width) {
  float* copy = new float[count * width + 1];
  const nb::capsule owner(copy, [](void* p) noexcept { delete[] static_cast<float*>(p); });
  for (size_t row = 0; row < count; row++) std::copy_n(rows[row], width, copy + row * width);
  return {copy, {count, width}, owner};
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
  nb::object last_biases;
#define READ(object, target, field) read(object, #field, target.field)
  for (const nb::handle object : objects) {
    Segment& segment = segments.emplace_back();
    READ(object, segment, tokens), READ(object, segment, start), READ(object, segment, pages);
    READ(object, segment, outputs), READ(object, segment, targets), READ(object, segment, history);
    READ(object, segment, logprobs), READ(object, segment, prompt_logprobs);
    READ(object, segment, masks), READ(object, segment, blocks), READ(object, segment, tail);
    READ(object, segment, scores), READ(object, segment, window_pages);
    READ(object, segment, state), READ(object, segment, committed), READ(object, segment, restore);
    READ(object, segment, saves), READ(object, segment, output_hidden_states);
    READ(object, segment, input_hidden_states), READ(object, segment, hints);
    READ(object, segment, shortlist), READ(object, segment, drafting);
    const nb::object options = object.attr("sampling");
    Sampling& s = segment.sampling;
    READ(options, s, temperature), READ(options, s, top_k), READ(options, s, top_p);
    READ(options, s, min_p), READ(options, s, stream), READ(options, s, presence_penalty);
    READ(options, s, frequency_penalty), READ(options, s, repetition_penalty);
    READ(options, s, prompt_length), READ(options, s, banned);
    READ(options, s, banned_until), READ(options, s, id_limit);
    // A request's prompts share one table of biases, which is far quicker to copy than to convert.
    const nb::object biases = options.attr("logit_bias");
    if (biases.is(last_biases))
      s.logit_bias = segments[segments.size() - 2].sampling.logit_bias;
    else
      READ(options, s, logit_bias);
    last_biases = biases;
  }
#undef READ
  return segments;
}

void search_grids(const std::string& isa, nb::handle search, Array<float> codes, Array<float> scales) {
  require(codes.ndim() == 2 && scales.size() == codes.shape(1), "codes and scales do not match");
  const size_t inputs = codes.shape(0), outputs = codes.shape(1);
  const size_t grids = nb::len(nb::getattr(search, "inverses"));
  require(grids > 0, "there is no grid to search");
  require(inputs % 2 == 0, "a group must have an even number of inputs");
  const auto table = [&](const char* name, size_t size) {
    std::span<const float> values;
    read(search, name, values);
    require(values.size() == size, "a table of the search has the wrong size");
    return values.data();
  };
  Scratch<float> scratch;
  const GridJob job{int(inputs), int(outputs), int(grids), nb::cast<float>(search.attr("centre")),
                    table("aims", inputs * outputs), table("totals", inputs),
                    table("inverses", grids * outputs), table("shifts", grids * outputs),
                    table("recurrence", inputs * inputs), table("pivots", inputs),
                    table("level", inputs), codes.data(), scales.data(),
                    scratch.reserve(4 * inputs * kGridOutputs)};
  const Kernels& kernels = kernels_named(isa);
  nb::gil_scoped_release release;
  kernels.search_grids(job);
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
  module.def("search_grids", search_grids);

  nb::class_<Model>(module, "Model")
      .def("__init__",
           [](Model* self, const std::string& isa, int threads, Integers widths, float eps) {
             new (self) Model(isa, threads, std::move(widths), eps);
           })
      .def("define_weights",
           [](Model& model, const std::vector<RunArgument>& arguments, int outputs, bool gated,
              bool whole) {
             std::vector<StoredRun> runs;
             for (const auto& [type, columns, group, scale_bytes, from_zero, a] : arguments)
               runs.push_back({type, columns, group, scale_bytes, from_zero, bytes_of(a[0]),
                               bytes_of(a[1]), bytes_of(a[2]), bytes_of(a[3]), bytes_of(a[4]),
                               bytes_of(a[5]), bytes_of(a[6]), bytes_of(a[7]), bytes_of(a[8])});
             nb::gil_scoped_release release;
             return model.define_weights(runs, outputs, gated, whole);
           })
      .def("borrow_weights", &Model::borrow_weights, nb::keep_alive<1, 2>())
#define METHOD(name) .def(#name, with_arrays(&Model::name))
      QSPEC_PLAIN_METHODS(METHOD)
#undef METHOD
      .def("share_threads", &Model::share_threads)
      .def("entry_bytes", &Model::entry_bytes)
      .def("export_entry",
           [](const Model& model, int kinds, int entry, Array<uint8_t> out) {
             nb::gil_scoped_release release;
             model.export_entry(kinds, entry, {reinterpret_cast<char*>(out.data()), out.size()});
           })
      .def("import_entry",
           [](Model& model, int kinds, int entry, int position, Blob data) {
             nb::gil_scoped_release release;
             model.import_entry(kinds, entry, position, bytes_of(data));
           })
      .def("weight_bytes", &Model::weight_bytes)
      .def("second_plane_bytes", &Model::second_plane_bytes)
      .def(
          "cache",
          [](Model& model) {
            return nb::ndarray<nb::numpy, uint8_t>(model.cache().data(), {model.cache().size()});
          },
          nb::rv_policy::reference_internal)
      .def("logits",
           [](Model& model, const nb::list& objects, int bits, bool first_plane) {
             const std::vector<Segment> segments = segments_of(objects);
             size_t rows;
             {
               nb::gil_scoped_release release;
               rows = model.forward(segments, bits, first_plane);
             }
             return copy_rows(model.logits(), rows, model.vocab());
           })
      .def("hidden_states",
           [](Model& model) {
             return copy_rows({model.hidden_states().data(), 0}, 1, model.hidden_states().size());
           })
      .def("run", [](Model& model, const nb::list& objects, int bits, bool first_plane) {
        const std::vector<Segment> segments = segments_of(objects);
        std::vector<Choice> choices;
        {
          nb::gil_scoped_release release;
          choices = model.run(segments, bits, first_plane);
        }
        nb::list rows;
        for (const Choice& choice : choices)
          rows.append(nb::make_tuple(choice.token, choice.margin, choice.logprob, choice.top, choice.rank));
        return nb::make_tuple(rows, model.attention_seconds());
      });
}
