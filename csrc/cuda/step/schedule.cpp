// Each node goes as early as it can. It joins the tracks of its latest dependencies if each block
// would need only its own tiles of them, and otherwise starts a track on the next level. Then work
// that nothing is waiting for moves later, where it runs beside other work.
#include "cuda/step/schedule.h"

#include <optional>

#include "cuda/step/tiling.h"

namespace lv::step {
namespace {

// A track's records must fit in shared memory, and a thread reads each header.
constexpr std::size_t kMostNodes = 160;

bool is_layer(const Node& node) { return node.as<LayerJob>(); }
bool is_job(const Node& node) { return !node.is_torchs(); }

Track track_of(const Node& node, const Tiling& tiling, int level) {
  return {{},
          ceil_div(node.rows, tiling.rows),
          ceil_div(node.columns, tiling.columns),
          node.groups,
          node.parts,
          variant_for(node.kind),
          level};
}

class Scheduler {
 public:
  explicit Scheduler(std::vector<Node>& nodes)
      : nodes_(nodes),
        track_(nodes.size()),
        dependencies_(nodes.size()),
        dependents_(nodes.size()) {}

  Schedule run() {
    for (std::size_t n = 0; n < nodes_.size(); ++n) place(n);
    for (int level = last_level_ - 1; level >= 0; --level) {
      for (std::size_t t = 0; t < tracks_.size(); ++t) {
        if (tracks_[t].level != level || tracks_[t].nodes.empty()) continue;
        if (has(tracks_[t], is_layer)) {
          postpone_layers(t);
        } else if (has(tracks_[t], is_job)) {
          postpone(tracks_[t]);
        }
      }
    }
    const auto is_empty = [](const Track& track) { return track.nodes.empty(); };
    tracks_.erase(std::remove_if(tracks_.begin(), tracks_.end(), is_empty), tracks_.end());
    return {tracks_, dependencies_};
  }

 private:
  int level_of(std::size_t n) const { return tracks_[track_[n]].level; }

  void place(std::size_t n) {
    int level = -1;
    for (std::size_t earlier = 0; earlier < n; ++earlier) {
      bool depends = false;
      for_each_hazard(nodes_[earlier], nodes_[n],
                      [&](const Access&, const Access&) { depends = true; });
      if (!depends) continue;
      dependencies_[n].push_back(earlier), dependents_[earlier].push_back(n);
      level = std::max(level, level_of(earlier));
    }
    std::vector<std::size_t> latest;
    for (const std::size_t earlier : dependencies_[n]) {
      if (level_of(earlier) == level) latest.push_back(earlier);
    }
    Node& node = nodes_[n];
    const std::optional<Tiling> joined =
        latest.empty() ? std::nullopt : tiling_to_join(node, latest);
    node.tiling = joined.value_or(node.tiling);
    Track track = track_of(node, node.tiling, joined ? level : level + 1);
    for (std::size_t i = 0; joined && i < latest.size(); ++i) {
      Track& other = tracks_[track_[latest[i]]];
      if (other.variant != Variant::either) track.variant = other.variant;
      track.nodes.insert(track.nodes.end(), other.nodes.begin(), other.nodes.end());
      other.nodes.clear();
    }
    track.nodes.push_back(n);
    std::sort(track.nodes.begin(), track.nodes.end());
    add(track);
  }

  void add(const Track& track) {
    for (const std::size_t n : track.nodes) track_[n] = tracks_.size();
    tracks_.push_back(track);
    last_level_ = std::max(last_level_, track.level);
  }

  // The tiling with which the node can share one track with these dependencies, if there is one.
  std::optional<Tiling> tiling_to_join(const Node& node,
                                       const std::vector<std::size_t>& latest) const {
    Tiling tiling = node.tiling;
    if (node.flexible) {
      const Track& track = tracks_[track_[latest[0]]];
      const Tiling& theirs = nodes_[latest[0]].tiling;
      tiling = {track.row_tiles > 1 ? theirs.rows : node.rows,
                track.column_tiles > 1 ? theirs.columns : node.columns};
      if (!accepts(node, tiling)) return std::nullopt;
    }
    const Track own = track_of(node, tiling, 0);
    std::set<std::size_t> tracks;
    std::set<Variant> variants = {Variant::either, own.variant};
    std::size_t size = 1;
    bool is_local = !node.is_torchs() && own.groups * own.parts == 1;
    for (const std::size_t n : latest) {
      const Node& earlier = nodes_[n];
      const Track& track = tracks_[track_[n]];
      if (tracks.insert(track_[n]).second)
        size += track.nodes.size(), variants.insert(track.variant);
      is_local = is_local && !earlier.is_torchs() && track.groups * track.parts == 1 &&
                 track.row_tiles == own.row_tiles && track.column_tiles == own.column_tiles;
      for_each_hazard(earlier, node, [&](const Access& a, const Access& b) {
        is_local =
            is_local &&
            (own.row_tiles == 1 || (earlier.tiling.rows == tiling.rows && share_rows(a, b))) &&
            (own.column_tiles == 1 || share_columns(a, earlier.tiling.columns, b, tiling.columns));
      });
    }
    return is_local && variants.size() < 3 && size <= kMostNodes ? std::optional(tiling)
                                                                 : std::nullopt;
  }

  using Test = bool (*)(const Node&);
  bool has(const Track& track, Test test) const {
    return std::any_of(track.nodes.begin(), track.nodes.end(),
                       [&](std::size_t n) { return test(nodes_[n]); });
  }
  bool level_has(int level, Test test) const {
    return std::any_of(tracks_.begin(), tracks_.end(), [&](const Track& track) {
      return track.level == level && has(track, test);
    });
  }

  // Gradients and sums go to the last launch that is early enough. What needs nothing stays first.
  void postpone(Track& track) {
    if (track.level == 0) return;
    int level = last_level_;
    for (const std::size_t n : track.nodes) {
      for (const std::size_t dependent : dependents_[n]) {
        if (track_[dependent] != track_[n]) level = std::min(level, level_of(dependent) - 1);
      }
    }
    while (level > track.level && !level_has(level, is_job)) --level;
    track.level = level;
  }

  // Layers that the next level does not need move there to run beside its own layers, as a decoder
  // does beside many adversaries.
  void postpone_layers(std::size_t t) {
    Track later = tracks_[t];
    later.nodes.clear(), ++later.level;
    std::vector<std::size_t> staying;
    for (auto n = tracks_[t].nodes.rbegin(); n != tracks_[t].nodes.rend(); ++n) {
      const auto allows = [&](std::size_t dependent) {
        return level_of(dependent) > later.level ||
               std::count(later.nodes.begin(), later.nodes.end(), dependent);
      };
      auto& list = std::all_of(dependents_[*n].begin(), dependents_[*n].end(), allows) ? later.nodes
                                                                                       : staying;
      list.insert(list.begin(), *n);
    }
    if (has(later, is_layer) && level_has(later.level, is_layer)) {
      tracks_[t].nodes = staying;
      add(later);
    }
  }

  std::vector<Node>& nodes_;
  std::vector<Track> tracks_;
  std::vector<std::size_t> track_;  // of each node
  std::vector<std::vector<std::size_t>> dependencies_, dependents_;
  int last_level_ = 0;
};

}  // namespace

Schedule schedule(std::vector<Node>& nodes) { return Scheduler(nodes).run(); }

}  // namespace lv::step
