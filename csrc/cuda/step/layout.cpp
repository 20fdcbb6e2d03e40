#include "cuda/step/layout.h"

namespace lv::step {
namespace {

// Two stages, of the right factor's panel and one or two of the left one's.
Needs staged_needs(const Tiling& tile) {
  return {2 * (1 + ceil_div(tile.rows, kPanel)) * kPanel * kPanel * Index(sizeof(float)), kThreads,
          true};
}

}  // namespace

Needs lay_out(LayerJob& job, const Node& node, const Tiling& tile, const Graph&) {
  if (node.kind == JobKind::staged_layer) return staged_needs(tile);
  if (node.kind == JobKind::direct_layer) {
    // The warps that are left over split the summed axis.
    WarpLayout& warps = job.warps;
    warps.band_bits = bits_over(ceil_div(tile.rows, kTensorRows));
    const int warp_bits = kThreadBits - kWarpBits - warps.band_bits;
    const Index steps = ceil_div(job.depth, 16);
    warps.across_bits = least(bits_over(ceil_div(tile.columns, kTensorColumns)), warp_bits);
    warps.slice_bits = least(warp_bits - warps.across_bits, bits_over(steps));
    job.chunk = 16 * ceil_div(steps, 1 << warps.slice_bits);
    constexpr Index kPartialBytes = kThreads / kWarp * kTensorRows * kTensorColumns * sizeof(float);
    return {kPartialBytes, kThreads, true};
  }
  // More teams share 4 x 4 elements while there are idle threads and each team has a step to take.
  constexpr Index kStep = 4 * kTeam;
  const Index quads = ceil_div(tile.columns, 4), units = ceil_div(tile.rows, 4) * quads,
              steps = ceil_div(job.depth, kStep);
  const int idle_bits = std::max(kThreadBits - kTeamBits - bits_over(units), 0);
  const int team_bits = std::min({idle_bits, bits_over(steps), kWarpBits - kTeamBits});
  job.quads = divisor_for(quads, units + kWarp), job.slice_bits = kTeamBits + team_bits;
  job.chunk = kStep * ceil_div(steps, 1 << team_bits);
  return {0, units << job.slice_bits};
}

Needs lay_out(UpdateJob& job, const Node& node, const Tiling& tile, const Graph&) {
  const auto has_quads = [](const Matrix& matrix) {
    return reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 && matrix.pitch % 4 == 0 &&
           matrix.group % 4 == 0;
  };
  const Matrix matrices[] = {job.parameter, {job.first}, {job.second},
                             job.out,       job.kept,    job.given};
  job.is_aligned = node.columns % 4 == 0 && tile.columns % 4 == 0 &&
                   std::all_of(matrices, std::end(matrices), has_quads);
  return {};
}

Needs lay_out(GradientJob& job, const Node& node, const Tiling& tile, const Graph& graph) {
  job.column_bits = bits_over(node.tiling.columns);
  lay_out(job.update, node, tile, graph);
  return node.kind == JobKind::staged_gradient ? staged_needs(tile) : Needs{};
}

Needs lay_out(CategoricalLossJob& job, const Node& node, const Tiling& tile, const Graph&) {
  // Idle threads join the teams. With none to spare, a thread takes about eight classes.
  const Index cells = tile.rows * tile.columns, classes = ceil_div(job.first_centre, node.columns);
  const int wanted = std::max(kThreadBits - bits_over(cells), bits_under(classes / 8));
  job.team_bits = std::min({wanted, bits_over(classes), kWarpBits});
  return {0, cells << job.team_bits};
}

Needs lay_out(SumJob& job, const Node&, const Tiling& tile, const Graph& graph) {
  job.column_bits = bits_over(tile.columns);
  const int output_bits = job.column_bits + bits_over(tile.rows);
  // Adjacent threads read adjacent elements, and each reads about eight if there are enough
  // threads.
  job.neighbour_bits = job.stride == 1 ? 0 : least(job.column_bits, kWarpBits);
  const int spare_bits = std::max(kThreadBits - output_bits, job.stride == 1 ? kWarpBits : 0);
  job.slice_bits = least(bits_over(ceil_div(job.count, 8)), spare_bits);
  const bool has_barriers = job.neighbour_bits + job.slice_bits > kWarpBits;
  return {has_barriers ? kThreads * item_size(graph.dtype) : 0,
          has_barriers ? kThreads : Index(1) << (output_bits + job.slice_bits), has_barriers};
}

}  // namespace lv::step
