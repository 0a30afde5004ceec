// The Python module. _native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <system_error>

#include "program.h"
#include "sampler.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace foredraft;

namespace {

template <typename Item>
using Table = nb::ndarray<const Item, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using StridedRows = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using WordArray = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Pages = nb::ndarray<uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Rows = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Keys = nb::ndarray<float, nb::ndim<3>, nb::c_contig, nb::device::cpu>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;
using Integers = std::vector<int32_t>;
using Floats = std::vector<float>;

void pack_matrix(Matrix* self, Device& device, const Table<uint8_t>& bytes, Format format, std::vector<float> bias,
                 const Table<float>& scales, const Table<uint8_t>& zeros, int group) {
  const int outputs = int(bytes.shape(0)), inputs = int(bytes.shape(1)) / (format == Format::bfloat16 ? 2 : 1);
  const auto checked = [&](const auto& table) {
    if (table.is_valid() &&
        (group < 1 || int(table.shape(0)) != outputs || int(table.shape(1)) != count_tiles(inputs, group))) {
      throw std::invalid_argument("scales and zero points need a value for each group of each output");
    }
    return table.is_valid() ? table.data() : nullptr;
  };
  const Weights weights{format, outputs, inputs, bytes.data(), checked(scales), checked(zeros), group};
  nb::gil_scoped_release unlocked;
  new (self) Matrix(device, weights, std::move(bias));
}

auto create_expert_cache(int descriptor, double share, double bytes_per_second, double deadline_seconds) {
  return ExpertCache::create(descriptor, {share, bytes_per_second, deadline_seconds});
}

auto count_experts(const ExpertCache& cache) {
  const ExpertCounts counts = cache.counts();
  return std::tuple(counts.hits, counts.misses, counts.prefetched, counts.bytes_moved);
}

void raise_os_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  }
}

void add_expert(Experts& experts, const Matrix& gated, const Matrix& down) { experts.add({gated, down}); }

void add_update(Adapter& adapter, const Table<uint16_t>& a, const Table<uint16_t>& b) {
  require(a.shape(0) == b.shape(1), "A and B differ in rank");
  adapter.add(a.data(), b.data(), int(a.shape(0)), int(a.shape(1)), int(b.shape(0)));
}

template <auto copy>
void copy_pages(KvCache& cache, const Integers& pages, const Pages& data) {
  if (data.shape(0) != pages.size() || data.shape(1) != cache.page_bytes()) {
    throw std::invalid_argument("the data must have one row of page_bytes for each page");
  }
  nb::gil_scoped_release unlocked;
  for (size_t at = 0; at < pages.size(); ++at) (cache.*copy)(pages[at], data.data() + at * cache.page_bytes());
}

void read_keys(const KvCache& cache, int layer, const Integers& pages, const Keys& out) {
  const CacheShape& shape = cache.shape({false, layer});
  if (int(out.shape(0)) != shape.heads || int(out.shape(2)) != shape.head_dim) {
    throw std::invalid_argument("keys are [head, count, head_dim]");
  }
  cache.read_keys(layer, pages, int(out.shape(1)), out.data());
}

void gather_slots(KvCache& cache, int layer, const Integers& source, const Table<int64_t>& kept,
                  const Integers& target) {
  require(int(kept.shape(0)) == cache.shape({false, layer}).heads, "each head needs a row of slots to keep");
  cache.gather_slots(layer, source, kept.data(), int(kept.shape(1)), target);
}

void multiply(Multiplier& multiplier, const Rows& in, const Matrix& matrix, const Rows& out) {
  if (int(in.shape(1)) != matrix.inputs) throw std::invalid_argument("operand widths differ");
  if (out.shape(0) != in.shape(0) || int(out.shape(1)) != matrix.panels * kPanel) {
    throw std::invalid_argument("the result needs whole panels for each row");
  }
  multiplier.multiply_alone(in.data(), int(in.shape(0)), matrix, out.data());
}

auto to_array(const Register& found) {
  return nb::ndarray<nb::numpy, float, nb::ndim<2>>(found.row(0), {size_t(found.rows), size_t(found.width)},
                                                    nb::handle(), {found.stride, 1});
}

template <typename Run>
const Register& without_gil(const Run& run) {
  try {
    nb::gil_scoped_release released;
    return *run();
  } catch (const Interrupted&) {
    PyErr_SetString(PyExc_InterruptedError, "the step was interrupted");
    throw nb::python_error();
  }
}

auto run_program(Program& program, const WordArray& step, int result) {
  return to_array(without_gil([&] { return &program.run({step.data(), step.size()}, result); }));
}

auto resume_program(Program& program, int result) {
  return to_array(without_gil([&] { return &program.resume(result); }));
}

auto view_register(const Program& program, int index) { return to_array(program.view(index)); }

auto resize_register(Program& program, int index, int rows) { return to_array(program.resize(index, rows)); }

void sample_rows(Device& device, const StridedRows& logits, const WordArray& sampling, int guesses, const Rows& out) {
  require(!out.shape(0) || logits.stride(1) == 1, "rows of logits must be contiguous");
  sample(device, {logits.data(), size_t(logits.stride(0)), int(logits.shape(0)), int(logits.shape(1))},
         {sampling.data(), sampling.size()}, {out.data(), int(out.shape(0)), int(out.shape(1)), guesses});
}

}  // namespace

NB_MODULE(_native, module) {
  // Daemon threads may still hold objects when the interpreter exits.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(raise_os_error);
  module.attr("PANEL") = kPanel;
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.def("uniform_noise", uniform_noise);
  module.def("prefers_many_streams", prefers_many_streams);
  module.def("kernel_paths", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : runnable_kernels()) names.push_back(kernels->name);
    return names;
  });

  nb::enum_<Format>(module, "Format")
      .value("bfloat16", Format::bfloat16)
      .value("int8", Format::int8)
      .value("fp8", Format::fp8)
      .value("int4", Format::int4)
      .value("mxfp4", Format::mxfp4);
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("swigluoai", Activation::swigluoai)
      .value("sigmoid", Activation::sigmoid);
  nb::enum_<Epilogue>(module, "Epilogue")
      .value("store", Epilogue::store)
      .value("add", Epilogue::add)
      .value("gated", Epilogue::gated);

  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int, bool>())
      .def("sample", sample_rows, Unlocked());

  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", pack_matrix, "device"_a, "values"_a, "format"_a, "bias"_a = std::vector<float>(),
           "scales"_a = nb::none(), "zeros"_a = nb::none(), "group"_a = 0)
      .def_prop_ro("aligned", [](const Matrix& matrix) { return matrix.format == Format::int16; })
      .def_rw("activation", &Matrix::activation)
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs);

  nb::class_<Router>(module, "Router").def(nb::init<int, int, bool, Floats>());
  nb::class_<ExpertCache>(module, "ExpertCache").def_static("create", create_expert_cache).def("counts", count_experts);
  nb::class_<Experts>(module, "Experts")
      .def(nb::init<Router, std::shared_ptr<ExpertCache>>(), "router"_a, "cache"_a = nb::none())
      .def_ro("cache", &Experts::cache)
      .def("add", add_expert, Unlocked());

  nb::class_<Adapter>(module, "Adapter")
      .def(nb::init<size_t>())
      .def_static("count_words", &Adapter::count_words)
      .def("add", add_update, Unlocked());

  nb::class_<Multiplier>(module, "Multiplier")
      .def(nb::init<Device&>(), nb::keep_alive<1, 2>())
      .def("multiply", multiply, Unlocked());

  nb::class_<CacheShape>(module, "CacheShape").def(nb::init<>()).def(nb::init<int, int, int, int, int>());
  nb::class_<CacheLayer>(module, "CacheLayer").def(nb::init<bool, int>());
  nb::class_<StateShape>(module, "StateShape").def(nb::init<int, size_t>());
  nb::class_<KvCache>(module, "KvCache")
      .def(nb::init<CacheShape, CacheShape, int, bool, StateShape>(), "full"_a, "window"_a, "pages"_a, "int8"_a,
           "state"_a = StateShape())
      .def_prop_ro("page_bytes", &KvCache::page_bytes)
      .def("read_pages", &copy_pages<&KvCache::read_page>)
      .def("write_pages", &copy_pages<&KvCache::write_page>)
      .def("copy_slot", &KvCache::copy_slot)
      .def("read_keys", read_keys, Unlocked())
      .def("gather_slots", gather_slots, Unlocked());

  nb::class_<HeadNorms>(module, "HeadNorms").def(nb::init<Floats, Floats, Floats, float>());
  nb::class_<AttentionLayer>(module, "AttentionLayer")
      .def(nb::init<CacheLayer, bool, int, int, float, int, HeadNorms, Floats, bool>(), "cached"_a, "stores"_a,
           "heads"_a, "rope"_a, "scale"_a, "window"_a = 0, "norms"_a = HeadNorms(), "sinks"_a = Floats(),
           "causal"_a = true);
  nb::class_<DeltaShape>(module, "DeltaShape")
      .def(nb::init<int, int, int, int, int>())
      .def_prop_ro("state_bytes", &DeltaShape::state_bytes);
  nb::class_<DeltaLayer>(module, "DeltaLayer").def(nb::init<DeltaShape, Floats, Floats, Floats, Floats, float>());
  nb::class_<Program>(module, "Program")
      .def(nb::init<Device&, KvCache&, int>(), "device"_a, "cache"_a, "max_loras"_a = 0, nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>())
      .def("add_register", &Program::add_register)
      .def("embed", &Program::embed, "table"_a, "out"_a, "first_token"_a = 0, "vocab_size"_a = 0)
      .def("input", &Program::input)
      .def("rms_norm", &Program::rms_norm)
      .def("matmul", &Program::matmul, "source"_a, "matrix"_a, "epilogue"_a, "out"_a, "update"_a = -1)
      .def("add_rope", &Program::add_rope)
      .def("attention", &Program::attention)
      .def("experts", &Program::experts, "source"_a, "logits"_a, "experts"_a, "out"_a, "following"_a = nb::none(),
           "guess"_a = 0)
      .def("gated_delta", &Program::gated_delta)
      .def("scale", &Program::scale)
      .def("add", &Program::add)
      .def("columns", &Program::columns)
      .def("join_columns", &Program::join_columns)
      .def("convolve_blocks", &Program::convolve_blocks)
      .def("gate", &Program::gate)
      .def("soft_cap", &Program::soft_cap)
      .def("copy", &Program::copy)
      .def("select_outputs", &Program::select_outputs)
      .def("pause", &Program::pause)
      .def("set_adapter", &Program::set_adapter)
      .def("commit_states", [](Program& self, const Integers& paths) { self.commit_states(paths); }, Unlocked())
      .def("touched_experts", &Program::touched_experts)
      .def("set_interrupted", &Program::set_interrupted)
      .def("run", run_program, nb::rv_policy::reference_internal)
      .def("resume", resume_program, nb::rv_policy::reference_internal)
      .def("resize", resize_register, nb::rv_policy::reference_internal)
      .def("view", view_register, nb::rv_policy::reference_internal);
}
