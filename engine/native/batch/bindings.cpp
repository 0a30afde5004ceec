// The Python module for the host's loops over sequences and draft nodes. _batch.pyi describes it.
// It uses pybind11, whose headers come with torch, so that scripts/gpu-check can build it on a bare node.
#include <pybind11/numpy.h>

#include "block_step.h"
#include "block_tree.h"
#include "costs.h"
#include "cuda_plan.h"
#include "draft_step.h"
#include "level_step.h"
#include "lookup.h"
#include "verification.h"

using namespace foredraft;

namespace {

template <typename Item>
using Array = py::array_t<Item, py::array::c_style>;

template <typename Item>
std::span<const Item> view(const Array<Item>& array) {
  return {array.data(), size_t(array.size())};
}

template <typename Item>
Array<Item> to_array(const std::vector<Item>& items) {
  Array<Item> array(items.size());
  std::copy(items.begin(), items.end(), array.mutable_data());
  return array;
}

py::tuple to_arrays(const DraftsWriter& drafts) {
  return py::make_tuple(to_array(drafts.tokens), to_array(drafts.parents), to_array(drafts.confidences),
                        to_array(drafts.offsets));
}

py::tuple to_arrays(const StepWriter& step, const SamplingWriter& sampling) {
  return py::make_tuple(to_array(step.words), to_array(sampling.finish()), sampling.count());
}

Samples to_samples(const Array<float>& table) {
  require(table.ndim() == 2 && table.shape(1) >= 2, "samples are [row, 2 or more]");
  return {table.data(), int(table.shape(0)), int(table.shape(1))};
}

void bind_steps(py::module_& module) {
  py::class_<Sequence, std::shared_ptr<Sequence>>(module, "Sequence").def(py::init<const py::object&>());
  py::class_<Commit>(module, "Commit")
      .def(py::init())
      .def(py::init<Integers, Integers, Integers, Integers, Integers>(), py::arg("sources") = Integers(),
           py::arg("targets") = Integers(), py::arg("window_sources") = Integers(),
           py::arg("window_targets") = Integers(), py::arg("state_paths") = Integers())
      .def("__bool__", [](const Commit& self) { return !self.is_empty(); })
      .def_readonly("sources", &Commit::sources)
      .def_readonly("targets", &Commit::targets)
      .def_readonly("window_sources", &Commit::window_sources)
      .def_readonly("window_targets", &Commit::window_targets)
      .def_readonly("state_paths", &Commit::state_paths);
  py::class_<BlockTables>(module, "BlockTables")
      .def(py::init<py::object>())
      .def(py::init<py::object, bool, py::object, int, int, py::object, int>());
  module.def("pack_sampling", [](const std::vector<std::tuple<Sequence*, Integers, int, int, int, std::string>>& rows) {
    SamplingWriter sampling;
    for (const auto& [sequence, path, row, logprobs, guesses, allowed] : rows) {
      sampling.add(*sequence, sequence->length(), path, row, logprobs, guesses, allowed);
    }
    return to_array(sampling.finish());
  });
  py::class_<CostCurve>(module, "CostCurve")
      .def(py::init<std::vector<std::pair<int, double>>>())
      .def("seconds", &CostCurve::seconds)
      .def("row_prices",
           [](const CostCurve& self, int base_rows, int most, double tokens_per_second, double least) {
             const std::vector<double> prices = self.row_prices(base_rows, most, tokens_per_second, least);
             return py::bytes(reinterpret_cast<const char*>(prices.data()), prices.size() * sizeof(double));
           })
      .def("best_rows", [](const CostCurve& self, const Array<double>& gains, double price, double most_seconds) {
        return self.best_rows(view(gains), price, most_seconds);
      });
  module.def("row_slots", [](const Array<int32_t>& step) {
    Integers slots;
    for (const Segment& one : read_step(view(step), INT32_MAX, INT32_MAX, INT32_MAX)) {
      for (int node = one.nodes() - int(one.tokens.size()); node < one.nodes(); ++node) {
        slots.push_back(cache_slot(one.pages, one.start + node));
      }
    }
    return to_array(slots);
  });
  module.def("written_blocks", [](const Array<int32_t>& step, bool full, int window_parts, int state_parts) {
    Integers blocks;
    for (const Segment& one : read_step(view(step), INT32_MAX, INT32_MAX, INT32_MAX, {full, 1, window_parts, state_parts})) {
      for (int at = 0; at < one.state_writes(state_parts); ++at) {
        const Words written = one.state_write(at, state_parts).pages;
        blocks.insert(blocks.end(), written.begin(), written.end());
      }
      const int end = one.start + one.nodes();
      for (int place = (end - int(one.tokens.size())) / kBlockSize; place < blocks_for(end); ++place) {
        if (full) blocks.push_back(one.pages[place]);
        for (int part = 0; part < window_parts; ++part) blocks.push_back(one.window_page(place, part, window_parts));
      }
    }
    return blocks;
  });
  using Patterns = std::vector<std::array<int, 6>>;
  using Limits = std::tuple<int, int, Patterns, int, bool, int, int, int>;
  module.def("plan_for_cuda", [](const Array<int32_t>& step, int rows, const Limits& given) {
    const auto& [vocab_size, blocks, patterns, max_loras, full, window, window_parts, state_parts] = given;
    PlanLimits limits{vocab_size, blocks, max_loras, {full, window, window_parts, state_parts}, {}};
    for (const auto& one : patterns) limits.patterns.push_back({one[0], one[1], one[2], one[3], one[4] != 0, one[5] != 0});
    const CudaPlan plan(view(step), rows, limits);
    return py::make_tuple(to_array(plan.words), plan.parts, plan.words[WalkWriter::kKeptRows]);
  });
  module.def("plan_commit_for_cuda", [](const Array<int32_t>& step, const Array<int32_t>& paths, int state_parts) {
    const auto segments = read_step(view(step), INT32_MAX, INT32_MAX, INT32_MAX, {false, 0, 0, state_parts});
    Integers words(WalkWriter::kHeader);
    const Integers written = WalkWriter(words, state_parts).add_commit(segments, view(paths));
    return py::make_tuple(to_array(words), written);
  });
}

void bind_verifier(py::module_& module) {
  module.attr("LOOKUP") = int(kLookup), module.attr("MODEL") = int(kModel), module.attr("GRAMMAR") = int(kGrammar);
  module.attr("COUNTS_SHAPE") = py::make_tuple(int(kSourceSets), kCountedDepths, 2);
  module.def("possible_tokens", possible_tokens);
  module.def("survey", survey);
  py::class_<RequestState>(module, "RequestState")
      .def(py::init<std::shared_ptr<Sequence>, int, int, int>())
      .def_readwrite("tables", &RequestState::tables)
      .def_readwrite("anchor_tokens", &RequestState::anchors)
      .def_readwrite("computed", &RequestState::computed)
      .def_readwrite("evicted", &RequestState::evicted)
      .def_readwrite("scored", &RequestState::scored)
      .def_readwrite("adapter_slot", &RequestState::adapter)
      .def_property_readonly("pending", &RequestState::pending)
      .def_property_readonly("stored", &RequestState::stored)
      .def_property_readonly("room", &RequestState::room)
      .def_property_readonly("is_scoring", &RequestState::is_scoring)
      .def("slots_wanted", &RequestState::slots_wanted);
  py::class_<Calibration, std::shared_ptr<Calibration>>(module, "Calibration")
      .def(py::init<bool>(), py::arg("fixed") = false)
      .def_readwrite("hit_rate", &Calibration::hit_rate)
      .def_readonly("guesses", &Calibration::guesses)
      .def("model_curve", &Calibration::model_curve);
  py::class_<Pace>(module, "Pace").def(py::init<CostCurve, double, double, double>());
  py::class_<Acceptance>(module, "Acceptance")
      .def_readonly("finished", &Acceptance::finished)
      .def_readonly("oversized", &Acceptance::oversized)
      .def_readonly("saving", &Acceptance::saving)
      .def_readonly("commit", &Acceptance::commit);
  py::class_<Outcome>(module, "Outcome")
      .def_readonly("outputs", &Outcome::outputs)
      .def_readonly("filled", &Outcome::filled)
      .def_readonly("tokens", &Outcome::tokens)
      .def_readonly("decoded_tokens", &Outcome::decoded_tokens)
      .def_readonly("model_tokens", &Outcome::model_tokens)
      .def_readonly("prompt_tokens", &Outcome::prompt_tokens);
  py::class_<Verification>(module, "Verification")
      .def(py::init<const py::dict&, std::shared_ptr<Calibration>, int, int>())
      .def_readonly("base_rows", &Verification::base_rows)
      .def_readonly("base_outputs", &Verification::base_outputs)
      .def_readonly("decoding", &Verification::decoding)
      .def_readonly("most_rows", &Verification::most_rows)
      .def_readonly("can_wait", &Verification::can_wait)
      .def("open_trees", &Verification::open_trees)
      .def("merge",
           [](Verification& self, const py::list& requests, int source, const Integers& lengths,
              const Array<int32_t>& tokens, const Array<int32_t>& parents, const Array<float>& confidences,
              const Array<int32_t>& offsets) {
             return self.merge(requests, {{view(tokens), view(parents), view(confidences)}, view(offsets)}, source, lengths);
           })
      .def("children_by_path", &Verification::children_by_path)
      .def("constrain", &Verification::constrain)
      .def("note_hints", &Verification::note_hints)
      .def("hints", &Verification::hints)
      .def("unexpanded_prob", &Verification::unexpanded_prob)
      .def("select",
           [](Verification& self, const py::buffer& min_accept_probs, int max_nodes, const std::optional<Pace>& pace) {
             const py::buffer_info prices = min_accept_probs.request();
             require(prices.item_type_is_equivalent_to<double>(), "the thresholds are float64");
             return self.select({static_cast<const double*>(prices.ptr), size_t(prices.size)}, max_nodes, pace);
           })
      .def("lay_out",
           [](Verification& self, const py::dict& constraints) {
             StepWriter step;
             SamplingWriter sampling;
             self.lay_out(constraints, step, sampling);
             return to_arrays(step, sampling);
           })
      .def("accept", [](Verification& self, const Array<float>& samples) { return self.accept(to_samples(samples)); })
      .def("report", [](Verification& self, Array<int64_t>& counts) {
        return self.report({counts.mutable_data(), size_t(counts.size())});
      });
}

void bind_proposers(py::module_& module) {
  using Trees = std::vector<GuessTree*>;
  using Sessions = DraftStep::Sessions;
  module.attr("MAX_DRAFT_NODES") = kMaxDraftNodes;
  py::class_<Lookup>(module, "Lookup")
      .def(py::init())
      .def("start_step", &Lookup::start_step)
      .def("prefetch", &Lookup::prefetch)
      .def("release", &Lookup::release)
      .def("propose", [](Lookup& self, const std::vector<std::tuple<int64_t, std::shared_ptr<Sequence>, int>>& requests) {
        DraftsWriter drafts;
        for (const auto& [id, sequence, max_depth] : requests) self.propose(id, sequence, max_depth, drafts);
        return to_arrays(drafts);
      });
  py::class_<Budget>(module, "Budget").def(py::init<const py::object&>());
  py::class_<Guess>(module, "Guess")
      .def_readonly("token", &Guess::token)
      .def_readonly("parent", &Guess::parent)
      .def_readonly("depth", &Guess::depth)
      .def_readonly("cache_index", &Guess::cache_index);
  py::class_<GuessTree>(module, "GuessTree")
      .def(py::init<std::shared_ptr<Sequence>>())
      .def_readwrite("length", &GuessTree::length)
      .def_readwrite("max_depth", &GuessTree::max_depth)
      .def("clear", &GuessTree::clear)
      .def("set_hint", &GuessTree::set_hint)
      .def("store", &GuessTree::store)
      .def("add_guess", &GuessTree::add_guess)
      .def("node", [](const GuessTree& self, size_t at) { return self.nodes.at(at); });
  py::class_<SessionState, GuessTree>(module, "SessionState")
      .def(py::init<std::shared_ptr<Sequence>, BlockTables, int>())
      .def_readwrite("computed", &SessionState::computed)
      .def_readwrite("fetching", &SessionState::fetching)
      .def_property_readonly("uncomputed", &SessionState::uncomputed)
      .def_property_readonly("slots", &SessionState::slots)
      .def_property_readonly("reach", &SessionState::reach);
  module.def("follow_sequences", follow_sequences);
  module.def("begin_drafts", [](const Trees& trees, const Integers& max_depths) {
    for (size_t at = 0; at < trees.size(); ++at) trees[at]->max_depth = max_depths.at(at), trees[at]->drop_hint();
  });
  module.def("walk_trees", walk_trees<Trees>);
  module.def("mark_verifying", mark_verifying<Trees>);
  module.def("write_drafts", [](const Trees& trees) {
    DraftsWriter drafts;
    for (const GuessTree* tree : trees) tree ? tree->write(drafts, 0) : drafts.end_draft();
    return to_arrays(drafts);
  });
  module.def("write_drafts_ahead", [](const Sessions& sessions, const Budget& budget) {
    DraftsWriter drafts;
    for (SessionState* session : sessions) {
      session ? session->write_ahead(budget, drafts) : drafts.end_draft();
    }
    return to_arrays(drafts);
  });
  py::class_<DraftStep>(module, "DraftStep")
      .def(py::init())
      .def_readonly("prefilled", &DraftStep::prefilled)
      .def_readonly("confirmed", &DraftStep::confirmed)
      .def("offer_for_draft", &DraftStep::offer_for_draft)
      .def("offer_ahead", &DraftStep::offer_ahead)
      .def("offer_root", &DraftStep::offer_root)
      .def("rank", [](DraftStep& self, size_t most) { return to_array(self.rank(most)); })
      .def("take", &DraftStep::take, py::return_value_policy::reference)
      .def("cut_to_fit", &DraftStep::cut_to_fit, py::return_value_policy::reference)
      .def("lay_out",
           [](DraftStep& self, int vocab_size, int guesses) {
             StepWriter step;
             SamplingWriter sampling;
             self.lay_out(vocab_size, guesses, step, sampling);
             return to_arrays(step, sampling);
           })
      .def("undo", &DraftStep::undo)
      .def(
          "accept",
          [](DraftStep& self, const Array<float>& samples, int guesses) { return self.accept(to_samples(samples), guesses); },
          py::return_value_policy::reference);
}

void bind_hidden_state_drafters(py::module_& module) {
  py::class_<ContextState, GuessTree>(module, "ContextState")
      .def(py::init<std::shared_ptr<Sequence>, BlockTables>())
      .def_readwrite("sequence", &ContextState::sequence)
      .def_readonly("covered", &ContextState::covered)
      .def("begin", &ContextState::begin);
  module.def("lay_out_contexts", [](const Contexts& contexts, const Integers& counts, int vocab_size) {
    StepWriter step;
    for (size_t at = 0; at < contexts.size(); ++at) lay_out_context(*contexts[at], counts.at(at), vocab_size, step);
    return to_array(step.words);
  });
  module.def("rare_tokens", [](const Contexts& contexts, const Array<bool>& listed, size_t most, int padding) {
    size_t width = 0;
    for (ContextState* one : contexts) one->find_rare_tokens(view(listed), most), width = std::max(width, one->rare_tokens.size());
    Array<int64_t> table({contexts.size(), width});
    int64_t* row = table.mutable_data();
    for (const ContextState* one : contexts) {
      std::fill(std::copy(one->rare_tokens.begin(), one->rare_tokens.end(), row), row + width, padding);
      row += width;
    }
    return table;
  });
  py::class_<BlockStep>(module, "BlockStep")
      .def(py::init([](Contexts contexts, int size, int reach, int mask_token, int vocab_size) {
        return BlockStep(std::move(contexts), {size, reach, mask_token, vocab_size});
      }))
      .def_property_readonly("has_penalties", &BlockStep::has_penalties)
      .def("lay_out",
           [](const BlockStep& self) {
             StepWriter step;
             self.lay_out(step);
             return to_array(step.words);
           })
      .def("sampling",
           [](const BlockStep& self, const Array<int32_t>& likeliest, int guesses) {
             SamplingWriter sampling;
             self.sample(view(likeliest), guesses, sampling);
             return py::make_tuple(to_array(sampling.finish()), sampling.count());
           })
      .def("known_parents", [](const BlockStep& self) { return to_array(self.known_parents()); })
      .def("accept", [](BlockStep& self, const Array<float>& samples, int guesses) { self.accept(to_samples(samples), guesses); })
      .def("accept_selector", [](BlockStep& self, const Array<float>& table, int width) { self.accept_selector(view(table), width); });
  module.def("write_block_trees", [](const Contexts& contexts, const Budget& budget, int guesses) {
    DraftsWriter drafts;
    BlockTrees(contexts, budget, guesses).write(drafts);
    return to_arrays(drafts);
  });
  py::class_<LevelStep>(module, "LevelStep")
      .def(py::init())
      .def("offer_roots", &LevelStep::offer_roots)
      .def("offer", &LevelStep::offer)
      .def("rank", [](LevelStep& self, size_t most) { return to_array(self.rank(most)); })
      .def("lay_out",
           [](LevelStep& self, size_t count, int first_row, int vocab_size, int guesses) {
             StepWriter step;
             SamplingWriter sampling;
             self.lay_out(count, first_row, vocab_size, guesses, step, sampling);
             return to_arrays(step, sampling);
           })
      .def("contexts", &LevelStep::contexts, py::return_value_policy::reference)
      .def("parent_rows", [](const LevelStep& self) { return to_array(self.parent_rows); })
      .def("accept", [](LevelStep& self, const Array<float>& samples, int guesses) { self.accept(to_samples(samples), guesses); });
}

}  // namespace

PYBIND11_MODULE(_batch, module) {
  bind_steps(module);
  bind_verifier(module);
  bind_proposers(module);
  bind_hidden_state_drafters(module);
}
