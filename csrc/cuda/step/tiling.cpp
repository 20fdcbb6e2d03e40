#include "cuda/step/tiling.h"

#include "cuda/step/layout.h"

namespace lv::step {
namespace {

// A block takes its rows through all of a layer of up to this size. A larger one is split by
// columns.
constexpr Index kMostNarrowWeights = 40'000, kMostNarrowColumns = 256;
constexpr Index kMostUnsplitGroupWeights = 24'000, kLeastLargeGroupWeights = 128 * 128;
// From this many multiply-adds in a step's gradients, they are computed on tensor cores.
constexpr Index kLeastTensorGradientWork = 25'000'000;
// The logarithms of the multiply-adds from which a product goes to cuBLAS. Where tensor cores are
// fast, three TF32 terms beat its float32 for longer, and its TF32 must also pay for a separate
// activation.
constexpr int kCublasBits = 26, kCublasBitsForTf32 = 30, kCublasBitsForThreeTerms = 33;
// A single call is either all ours or all torch's. It is ours while each layer has fewer
// multiply-adds than this logarithm says, and no more weights than stay in a cache.
constexpr int kCallBitsOnFastTf32 = 28;
constexpr Index kMostCallWeights = 1 << 21, kMostCallElements = 1 << 29;
// Each layer of a backward call has four tensors, and the call has a few more.
constexpr std::size_t kMostCallDepth = (kMostBases - 12) / 4;
// A single call whose maps and sums each have at most this many elements is one block's work, since
// a second launch would take longer.
constexpr Index kMostSingleBlockElements = 4096;
constexpr Index kFewestTileRows = 4, kMostTileRows = 32;

// As few rows as give each multiprocessor at most one tile.
Index tile_rows_for(const Device& device, Index rows, Index column_tiles = 1) {
  Index tall = kFewestTileRows;
  while (tall < kMostTileRows && ceil_div(rows, tall) * column_tiles > device.multiprocessors)
    tall *= 2;
  return tall;
}

bool is_narrow(Index depth, Index columns) {
  return depth * columns <= kMostNarrowWeights && columns <= kMostNarrowColumns;
}

Index blocks_for(Index rows, Index columns, const Tiling& tile) {
  return ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns);
}

Tiling layer_tiling(const Device& device, const Node& node) {
  const auto blocks = [&](const Tiling& tile) { return blocks_for(node.rows, node.columns, tile); };
  if (node.kind == JobKind::staged_layer) {
    // Two stages of the taller tile take 96 KiB.
    const bool is_tall =
        blocks({kPanel, kPanel}) > 2 * device.multiprocessors && device.shared_bytes >= 200 << 10;
    return {is_tall ? 2 * kPanel : kPanel, kPanel};
  }
  if (is_narrow(node.as<LayerJob>()->depth, node.columns))
    return {tile_rows_for(device, node.rows), node.columns};
  // The smallest tile that gives each multiprocessor at most one.
  for (const Tiling& tile : {Tiling{16, 32}, {16, 64}, {32, 64}}) {
    if (blocks(tile) <= device.multiprocessors) return tile;
  }
  return {32, 128};
}

// A tile of so many elements whose sizes are powers of two. It is 32 wide unless the node is thin.
Tiling tiling_of_size(const Node& node, Index elements) {
  const Index wide = std::max(elements >> bits_over(padded(node.rows)),
                              least<Index>(32, Index(1) << bits_over(padded(node.columns))));
  return {elements / wide, wide};
}

Tiling gradient_tiling(const Node& node) {
  if (node.kind == JobKind::staged_gradient) return {kPanel, kPanel};
  return tiling_of_size(node, 16 * kThreads / kTeam);
}

Tiling sum_tiling(const Device& device, const Node& node) {
  const Index count = node.as<SumJob>()->count;
  const bool is_small = node.columns <= 8 || node.columns * count <= 8192;
  return {tile_rows_for(device, node.rows), is_small ? node.columns : count < 1024 ? 32 : 8};
}

// Long rows are cut, unless there are enough of them for two blocks on each multiprocessor.
Tiling elementwise_tiling(const Device& device, const Node& node) {
  const Index tall = tile_rows_for(device, node.rows);
  if (node.rows == 1) return {tall, least<Index>(node.columns, 1024)};
  if (node.columns <= 256) return {tall, node.columns};
  const Index row_tiles = ceil_div(node.rows, tall), blocks = 2 * device.multiprocessors;
  const Index column_tiles = std::clamp<Index>(blocks / row_tiles, ceil_div(node.columns, 2048),
                                               ceil_div(node.columns, 256));
  return {tall, round_up(ceil_div(node.columns, column_tiles), kSummedColumns)};
}

bool suits_one_block(const Node& node) {
  const SumJob* const sum = node.as<SumJob>();
  const Index elements = node.rows * node.columns * (sum ? sum->count : 1);
  return (sum || node.as<Map>()) && elements <= kMostSingleBlockElements;
}

}  // namespace

bool is_for_cublas(const Graph& graph, Index rows, Index depth, Index columns) {
  const int on_fast_tf32 = graph.scope.allow_tf32 ? kCublasBitsForTf32 : kCublasBitsForThreeTerms;
  const int least_bits =
      graph.device.has_tensor_cores && graph.device.has_fast_tf32 ? on_fast_tf32 : kCublasBits;
  return graph.scope.is_step && rows * depth * columns >= Index(1) << least_bits;
}

Index most_rows_in_call(const Device& device, Index groups, const std::vector<Index>& widths,
                        bool is_guidance) {
  Index most_weights = 0, widest = 0;
  for (std::size_t l = 0; l < widths.size(); ++l) {
    widest = std::max(widest, groups * padded(widths[l]));
    if (l > 0) most_weights = std::max(most_weights, padded(widths[l - 1]) * padded(widths[l]));
  }
  if (widths.size() > kMostCallDepth + 1 || groups * most_weights > kMostCallWeights) return 0;
  const Index indexed = kMostCallElements / widest;
  // Plain PyTorch spends dozens of passes on what stands around the adversaries' products.
  if (is_guidance && device.has_tensor_cores && most_weights <= kMostNarrowWeights) return indexed;
  const int bits = device.has_fast_tf32 ? kCallBitsOnFastTf32 : kCublasBits;
  return least(indexed, (Index(1) << (bits + is_guidance)) / (groups * most_weights));
}

Engine engine_for(const Graph& graph, Index rows, Index depth, Index columns) {
  if (is_for_cublas(graph, rows, depth, columns)) return Engine::cublas;
  if (!graph.device.has_tensor_cores) return Engine::multiply_add;
  const bool is_tall = tile_rows_for(graph.device, rows) >= kTensorRows;
  if (is_narrow(depth, columns)) return is_tall ? Engine::direct : Engine::multiply_add;
  return blocks_for(rows, columns, {32, 64}) > graph.device.multiprocessors ? Engine::staged
                                                                            : Engine::direct;
}

Engine engine_for_groups(const Graph& graph, Index rows, Index groups, Index weights, bool split) {
  const Index least_rows = weights >= kLeastLargeGroupWeights ? kTensorRows : kMostTileRows;
  const bool is_large = split && tile_rows_for(graph.device, rows, groups) >= least_rows;
  return graph.device.has_tensor_cores && is_large ? Engine::direct : Engine::multiply_add;
}

bool splits_groups(const Network& network) {
  Index weights = 0;
  for (int l = 0; l < network.depth(); ++l) {
    weights += network.groups() * padded(network.outputs(l)) * padded(network.inputs(l));
  }
  return network.groups() > 1 && weights > kMostUnsplitGroupWeights;
}

GradientPlan gradient_plan(const Graph& graph, Index batch, Index outputs) {
  Index weights = 1;
  for (const Tensor& parameter : graph.scope.parameters) {
    if (parameter.ndim != 2 || !is_for_cublas(graph, batch, parameter.size[0], parameter.size[1]))
      weights += parameter.numel();
  }
  const bool on_tensor_cores =
      graph.device.has_tensor_cores && weights * batch >= kLeastTensorGradientWork;
  // The batch is cut to give each multiprocessor two tiles or, if it is very long, a few rounds of
  // them.
  const Index tiles = ceil_div(weights, on_tensor_cores ? 4096 : 512);
  const auto parts_for = [&](Index least_depth, Index blocks) {
    return least(batch / least_depth, blocks * graph.device.multiprocessors / tiles);
  };
  const Index parts = std::max({parts_for(256, 2), parts_for(1024, 8), Index(1)});
  return {on_tensor_cores && outputs > 4 ? Engine::staged : Engine::multiply_add,
          round_up(ceil_div(batch, parts), 16)};
}

void choose_tilings(const Graph& graph, std::vector<Node>& nodes) {
  const Device& device = graph.device;
  const bool is_one_block =
      !graph.scope.is_step && std::all_of(nodes.begin(), nodes.end(), suits_one_block);
  for (Node& node : nodes) {
    const UpdateJob* const update = node.as<UpdateJob>();
    if (is_one_block || node.is_torchs()) {
      node.tiling = {node.rows, node.columns};
    } else if (node.as<PackJob>()) {
      node.tiling = tiling_of_size(node, 4 * kThreads);
    } else if (node.tiling.columns) {
      node.tiling.rows =
          tile_rows_for(device, node.rows, ceil_div(node.columns, node.tiling.columns));
    } else if (node.as<LayerJob>()) {
      node.tiling = layer_tiling(device, node);
    } else if (node.as<GradientJob>()) {
      node.tiling = gradient_tiling(node);
    } else if (node.as<SumJob>()) {
      node.tiling = sum_tiling(device, node);
    } else if (update && node.groups * node.rows > 1) {
      node.tiling = {update->parts > 1 ? 16 : 64, kPanel};
    } else {
      node.tiling = elementwise_tiling(device, node), node.flexible = true;
    }
  }
}

bool accepts(const Node& node, const Tiling& tiling) {
  const Index elements = least(tiling.rows, node.rows) * least(tiling.columns, node.columns);
  const Map* const map = node.as<Map>();
  const bool has_sums = map && std::any_of(map->stores.begin(), map->stores.end(),
                                           [](const Store& s) { return s.summed; });
  const bool cuts_sums =
      has_sums && tiling.columns < node.columns && tiling.columns % kSummedColumns;
  return !cuts_sums && elements <= std::max<Index>(4096, node.tiling.rows * node.tiling.columns);
}

}  // namespace lv::step
