// Writes each track as the records that its blocks read, and gathers the tracks into launches.
#include "cuda/step/plan.h"

#include <cstring>
#include <map>
#include <utility>

#include "cuda/step/layout.h"
#include "cuda/step/map_code.h"
#include "cuda/step/schedule.h"
#include "cuda/step/tiling.h"

namespace lv::step {
namespace {

// A map takes four elements at a time only while their slots fit in this, or in a third of what a
// block may have.
constexpr Index kMostVectorSlotBytes = 48 << 10;

using Bytes = std::vector<char>;

// Records stay aligned to 16 bytes.
template <class Value>
void append(Bytes& bytes, const Value* values, std::size_t count = 1) {
  const auto* const first = reinterpret_cast<const char*>(values);
  bytes.insert(bytes.end(), first, first + count * sizeof(Value));
  bytes.resize(round_up(bytes.size(), 16));
}

// One or, for maps, several nodes. Jobs of one stage of a track are independent.
struct Job {
  std::vector<std::size_t> nodes;
  int stage;
  JobHeader header = {};
  Needs needs = {};
  Bytes body = {};
  std::vector<Index> addresses = {};  // where the body has one, in bytes

  template <class Record>
  void add(const Record* records, std::size_t count = 1) {
    const auto note = [&](const auto& field) {
      if constexpr (std::is_pointer_v<std::decay_t<decltype(field)>>) {
        const auto* const place = reinterpret_cast<const char*>(&field);
        if (field)
          addresses.push_back(body.size() + (place - reinterpret_cast<const char*>(records)));
      }
    };
    std::for_each_n(records, count, [&](Record const& record) { for_each_field(record, note); });
    append(body, records, count);
  }
};

// Whether two maps can be one job: each element of the later one needs only its own of the earlier.
bool can_fuse(const Node& earlier, const Node& later) {
  if (!earlier.as<Map>() || !later.as<Map>() || earlier.rows != later.rows ||
      earlier.columns != later.columns ||
      least(earlier.tiling.rows, earlier.rows) != least(later.tiling.rows, later.rows) ||
      least(earlier.tiling.columns, earlier.columns) !=
          least(later.tiling.columns, later.columns)) {
    return false;
  }
  std::vector<Array> arrays[2];
  bool is_elementwise = true;
  for (const int side : {0, 1}) {
    std::set<const Expression*> seen;
    for (const Store& store : (side ? later : earlier).as<Map>()->stores) {
      arrays[side].push_back(store.target);
      for_each_expression(store.value, seen, [&](const Expression& expression) {
        if (expression.source) arrays[side].push_back(expression.source);
      });
    }
  }
  for (const int side : {0, 1}) {
    for (const Store& store : (side ? later : earlier).as<Map>()->stores) {
      for (const Array& other : arrays[1 - side]) {
        const bool meets =
            !other.row_numbers && overlap(Access::anywhere(store.target), Access::anywhere(other));
        is_elementwise = is_elementwise && (!meets || (other == store.target && !store.summed));
      }
    }
  }
  return is_elementwise;
}

// Roughly a block's time, in elements.
Index cost_of(const std::vector<Job>& jobs, const BlockWork& work) {
  constexpr Index kOverhead = 1024;
  Index cost = 0;
  for (const Job& job : jobs) {
    const JobHeader& header = job.header;
    const Index tall = header.first_row, wide = header.first_column;
    cost += kOverhead + least(tall, header.rows - work.row_tile * tall) *
                            least(wide, header.columns - work.column_tile * wide);
  }
  return cost;
}

class Planner {
 public:
  Planner(const Graph& graph, std::vector<Node> nodes)
      : graph_(graph),
        item_(item_size(graph.dtype)),
        nodes_(std::move(nodes)),
        results_(graph.results()) {
    choose_tilings(graph, nodes_);
    schedule_ = schedule(nodes_);
  }

  std::vector<PlannedLaunch> launches() const {
    std::map<int, std::vector<const Track*>> levels;
    for (const Track& track : schedule_.tracks) levels[track.level].push_back(&track);
    std::vector<PlannedLaunch> launches;
    for (const auto& [level, tracks] : levels) {
      std::map<Variant, std::vector<const Track*>> kernels;
      for (const Track* track : tracks) {
        const Node& first = nodes_[track->nodes[0]];
        if (const Product* product = first.as<Product>()) {
          launches.emplace_back().product = *product;
          launches.back().jobs = {"cublas"};
        } else if (first.as<AllReduce>()) {
          launches.emplace_back().is_all_reduce = true;
          launches.back().jobs = {"all_reduce"};
        } else {
          kernels[track->variant].push_back(track);
        }
      }
      // The tile kernel runs more blocks at once, but is not worth a launch of its own.
      if (auto either = kernels.extract(Variant::either)) {
        auto& host = kernels[kernels.size() == 1 ? kernels.begin()->first : Variant::tiles];
        host.insert(host.end(), either.mapped().begin(), either.mapped().end());
      }
      for (const auto& [variant, own] : kernels) launches.push_back(launch(variant, own));
    }
    if (launches.empty()) launches.push_back(launch(Variant::tiles, {}));
    return launches;
  }

 private:
  PlannedLaunch launch(Variant variant, const std::vector<const Track*>& tracks) const {
    PlannedLaunch launch;
    Bytes records;
    std::multimap<Index, BlockWork, std::greater<>> by_cost;  // blocks start in order
    Index scratch_bytes = 0, record_bytes = 0;

    for (const Track* track : tracks) {
      const int offset = small(records.size());
      std::vector<Job> jobs = jobs_of(*track);
      Bytes bodies;
      std::vector<int> places;
      for (Job& job : jobs) {
        job.header.offset = (jobs.data() + jobs.size() - &job) * sizeof(JobHeader) + bodies.size();
        for (const Index address : job.addresses) {
          if (graph_.scope.is_step) break;
          places.push_back((jobs.size() * sizeof(JobHeader) + bodies.size() + address) /
                           sizeof(void*));
        }
        append(records, &job.header), append(bodies, job.body.data(), job.body.size());
        scratch_bytes = std::max(scratch_bytes, round_up(job.needs.scratch_bytes, 16));
        launch.jobs.push_back(member_names<JobKind>()[int(job.header.kind)]);
      }
      append(records, bodies.data(), bodies.size());
      const int addresses = places.size();
      places.insert(places.begin(), padded(addresses) - addresses, 0);
      append(records, places.data(), places.size());
      const int bytes = records.size() - offset;
      record_bytes = std::max<Index>(record_bytes, bytes);
      for (Index i = 0; i < track->row_tiles * track->column_tiles * track->groups * track->parts;
           ++i) {
        Index rest = i;
        const auto digit = [&](Index count) {
          return int(std::exchange(rest, rest / count) % count);
        };
        const BlockWork work{offset,
                             bytes,
                             int(jobs.size()),
                             digit(track->row_tiles),
                             digit(track->column_tiles),
                             digit(track->groups),
                             digit(track->parts),
                             addresses};
        by_cost.emplace(cost_of(jobs, work), work);
      }
    }
    if (scratch_bytes + record_bytes > graph_.device.shared_bytes) {
      throw Unsupported("a part of the step needs more shared memory than this GPU has");
    }
    std::vector<BlockWork> blocks;
    for (const auto& [cost, work] : by_cost) blocks.push_back(work);
    if (blocks.empty()) blocks.push_back({});
    launch.variant = variant, launch.blocks = small(blocks.size()),
    launch.shared_bytes = scratch_bytes + record_bytes;
    launch.arguments.blocks = graph_.memory.upload(blocks);
    launch.arguments.records = graph_.memory.upload(records);
    launch.arguments.scratch_bytes = scratch_bytes;
    return launch;
  }

  // Each node takes the first stage that follows its dependencies, or theirs if it can be fused.
  std::vector<Job> jobs_of(const Track& track) const {
    std::vector<Job> jobs;
    std::map<std::size_t, int> stage_of;
    for (const std::size_t n : track.nodes) {
      int stage = 0;
      for (const std::size_t earlier : schedule_.dependencies[n]) {
        if (stage_of.count(earlier))
          stage = std::max(stage, stage_of[earlier] + !can_fuse(nodes_[earlier], nodes_[n]));
      }
      const auto host = std::find_if(jobs.begin(), jobs.end(), [&](const Job& job) {
        return job.stage == stage && can_fuse(nodes_[job.nodes[0]], nodes_[n]);
      });
      (host == jobs.end() ? jobs.emplace_back(Job{{}, stage}) : *host).nodes.push_back(n);
      stage_of[n] = stage;
    }
    for (Job& job : jobs) encode(job);
    jobs.erase(
        std::remove_if(jobs.begin(), jobs.end(), [](const Job& job) { return job.body.empty(); }),
        jobs.end());
    const auto order = [](const Job& job) {
      return std::tuple(job.stage, job.needs.has_barriers, -job.needs.slot_width);
    };
    std::stable_sort(jobs.begin(), jobs.end(),
                     [&](const Job& a, const Job& b) { return order(a) < order(b); });
    // Jobs with no barrier of their own run side by side, each on the warps after the last one's.
    Index thread = 0;
    for (std::size_t j = 0; j < jobs.size(); ++j) {
      JobHeader& header = jobs[j].header;
      const Job& next = jobs[least(j + 1, jobs.size() - 1)];
      // Slots of another width would lie on other threads' slots.
      const bool slots_differ =
          next.needs.slot_width && next.needs.slot_width != jobs[j].needs.slot_width;
      const bool meets = next.stage > jobs[j].stage || next.needs.has_barriers || slots_differ;
      header.then = j + 1 == jobs.size() ? Then::end : meets ? Then::barrier : Then::next_job;
      header.first_thread = jobs[j].needs.has_barriers ? 0 : thread % kThreads;
      thread = meets ? 0 : thread + round_up(jobs[j].needs.threads, kWarp);
    }
    return jobs;
  }

  void encode(Job& job) const {
    Node node = nodes_[job.nodes[0]];
    JobHeader& header = job.header;
    header.kind = node.kind, header.rows = small(node.rows), header.columns = small(node.columns);
    header.first_row = small(node.tiling.rows), header.first_column = small(node.tiling.columns);
    const Tiling tile{least(node.tiling.rows, node.rows), least(node.tiling.columns, node.columns)};
    std::visit(
        [&](auto& work) {
          using Work = std::decay_t<decltype(work)>;
          if constexpr (std::is_same_v<Work, Map>) {
            encode_maps(job, tile);
          } else if constexpr (!std::is_same_v<Work, Product> && !std::is_same_v<Work, AllReduce>) {
            if (!has_fields<Work> && !graph_.scope.is_step)
              throw Unsupported("the kernel runs only within a step");
            job.needs = lay_out(work, node, tile, graph_), job.add(&work);
          }
        },
        node.work);
  }

  // Leaves the body empty if no result is needed.
  void encode_maps(Job& job, const Tiling& tile) const {
    std::vector<const std::vector<Store>*> maps;
    for (const std::size_t n : job.nodes) maps.push_back(&nodes_[n].as<Map>()->stores);
    const auto is_needed = [&](const Array& target) {
      const Access access = Access::anywhere(target);
      bool is_read = touches(results_, access);
      for (std::size_t n = job.nodes[0]; n < nodes_.size() && !is_read; ++n) {
        is_read =
            touches(nodes_[n].reads, access) && !std::count(job.nodes.begin(), job.nodes.end(), n);
      }
      return is_read;
    };
    const bool starts_on_quads = tile.columns == job.header.columns || tile.columns % 4 == 0;
    int width = tile.rows * tile.columns > kThreads && tile.columns >= 4 && starts_on_quads ? 4 : 1;
    MapCode code = compile_maps(maps, graph_.dtype, width, is_needed);
    if (width > 1 && code.scratch_bytes >
                         std::max(kMostVectorSlotBytes, Index(graph_.device.shared_bytes / 3))) {
      code = compile_maps(maps, graph_.dtype, width = 1, is_needed);
    }
    if (code.stores.empty()) return;
    // The threads of a row fill whole groups of summed columns, or else divide a warp.
    const Index needed = ceil_div(tile.columns, width), group = kSummedColumns / width;
    const Index lanes = needed < group ? Index(1) << bits_over(needed) : round_up(needed, group);
    code.job.lanes = divisor_for(lanes, tile.rows * lanes + kWarp),
    code.job.columns = job.header.columns;
    job.header.kind = width > 1 ? JobKind::vector_map : JobKind::map;
    job.needs = {code.scratch_bytes, tile.rows * lanes, false, width};
    job.add(&code.job);
    job.add(code.loads.data(), code.loads.size());
    job.add(code.stores.data(), code.stores.size());
    job.add(code.instructions.data(), code.instructions.size());
    const std::vector<float> floats(code.constants.begin(), code.constants.end());
    item_ == 4 ? job.add(floats.data(), floats.size())
               : job.add(code.constants.data(), floats.size());
    job.body.resize(job.body.size() + sizeof(Instruction));  // which the kernel reads ahead
  }

  const Graph& graph_;
  const Index item_;
  std::vector<Node> nodes_;
  const std::vector<Access> results_;
  Schedule schedule_;
};

}  // namespace

std::vector<PlannedLaunch> plan(const Graph& graph, std::vector<Node> nodes) {
  return Planner(graph, std::move(nodes)).launches();
}

}  // namespace lv::step
