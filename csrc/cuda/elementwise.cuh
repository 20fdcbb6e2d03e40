// The frames of the elementwise kernels. A thread takes four elements at a time, which is one
// 16-byte load of floats and one Philox block.
//
// A body has a `layout`, and two steps for a quad: fetch(span) starts its loads, and
// body(span, fetched) computes, stores, and returns the values that are to be summed. A thread
// fetches the body's kQuadsInFlight quads at once, since one is too few to keep the memory busy.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/layouts.cuh"

namespace lv {

template <class Body>
using LayoutOf = decltype(Body::layout);
template <class Body>
using PositionOf = typename LayoutOf<Body>::Position;
template <class Body>
using ValueOf = typename LayoutOf<Body>::Value;

constexpr int kBlockElements = 4 * kThreads;

// A small tensor gets a thread for each quad, so that it spreads over the whole GPU.
inline int quads_per_thread(Index total) { return total < 512 * kBlockElements ? 1 : 2; }

// The values, with zeros outside the span.
template <class T>
LV_DEVICE Quad<T> within(Span span, Quad<T> values) {
  LV_UNROLL
  for (int i = 0; i < 4; ++i) values.at[i] = span.has(i) ? values.at[i] : T(0);
  return values;
}

// Calls use(span, values) for the quads at first, first + step and so on, as far as `end`.
// `bounded` gives each one's span. With kOnce they are known to be in flight all at once.
template <bool kOnce, class Body, class Position, class Bounded, class Use>
LV_DEVICE void walk(const Body& body, Position first, Position step, Position end, Bounded bounded,
                    Use use) {
  using Layout = LayoutOf<Body>;
  constexpr int kQuads = Body::kQuadsInFlight;
  LV_NO_UNROLL
  for (; first < end; first += kQuads * step) {
    Span spans[kQuads];
    decltype(body.fetch(spans[0])) fetched[kQuads];
    LV_UNROLL
    for (int u = 0; u < kQuads; ++u) {
      const Position at = first + u * step < end ? first + u * step : first;
      spans[u] = Layout::kWholeQuads ? Span{0, 0, 4} : bounded(at);
      spans[u].first = body.layout.reorder(at);
      fetched[u] = body.fetch(spans[u]);
    }
#ifdef __CUDACC__
    // No load can move past this. To save registers, the compiler would put some off until their
    // use.
    if (!Layout::kGeneral) __syncwarp(__activemask());
#endif
    LV_UNROLL
    for (int u = 0; u < kQuads; ++u) {
      if (u == 0 || first + u * step < end) use(spans[u], body(spans[u], fetched[u]));
    }
    if (kOnce) break;
  }
}

// A block starts `block_step` after the last, and its threads on adjacent quads below `period`.
template <class Body, class Sums>
struct Map {
  Body body;
  Sums sums;
  PositionOf<Body> total, period, block_step, step, reach;
};

template <class Body, class Sums>
__global__ void __launch_bounds__(kThreads, LayoutOf<Body>::kBlocksPerMultiprocessor)
    map_quads(const __grid_constant__ Map<Body, Sums> p) {
  using Position = PositionOf<Body>;
  const Position first = Position(blockIdx.x) * p.block_step + 4 * threadIdx.x;
  if (first >= p.period) return;
  const int width = int(least<Position>(4, p.period - first));
  Quad<ValueOf<Body>> sum{};
  walk<std::is_same_v<Sums, Absent<ValueOf<Body>>>>(
      p.body, first, p.step, least<Position>(first + p.reach, p.total),
      [&](Position at) { return Span{0, 0, int(least<Position>(width, p.total - at))}; },
      [&](Span span, Quad<ValueOf<Body>> values) { sum += within(span, values); });
  p.sums.store(Span{p.body.layout.reorder(first), 0, width}, sum);
}

// Runs the body on every quad of [0, total). If `sums` is given, its element i gets the sum of the
// body's values at i, i + period and so on.
template <class Body, class Sums = Absent<ValueOf<Body>>>
void for_quads(const Body& body, Index total, const Place& place, const Sums& sums = Sums(),
               Index period = 0) {
  using Position = PositionOf<Body>;
  const Position all = total;
  const Position block = kBlockElements * std::min(quads_per_thread(total), Body::kQuadsInFlight);
  const Map<Body, Sums> map =
      sums ? Map<Body, Sums>{body, sums, all, Position(period), kBlockElements, Position(period),
                             all}
           : Map<Body, Sums>{body, sums, all, all, block, kBlockElements, block};
  start(map_quads<Body, Sums>, unsigned(ceil_div(map.period, map.block_step)), 0, place, map);
}

// 2^lane_bits threads share one segment of one row: a few threads for each of many short rows, and
// many blocks for each of a few long ones. The grid's y axis counts a row's segments.
template <class Body>
struct Reduce {
  Body body;
  typename LayoutOf<Body>::Rare each;  // where the values go if nothing is summed
  ValueOf<Body>* sums;
  PositionOf<Body> rows, width, segment;
  int lane_bits;
  ValueOf<Body> scale;
};

template <class Body>
__global__ void __launch_bounds__(kThreads, LayoutOf<Body>::kBlocksPerMultiprocessor)
    reduce_rows(const __grid_constant__ Reduce<Body> p) {
  using T = ValueOf<Body>;
  using Position = PositionOf<Body>;
  const unsigned lanes = 1u << p.lane_bits, lane = threadIdx.x & (lanes - 1);
  const Position row =
      (Position(blockIdx.x) << (kThreadBits - p.lane_bits)) + (threadIdx.x >> p.lane_bits);
  const Position column = Position(blockIdx.y) * p.segment, begin = row * p.width + column;
  const Position end = begin + least<Position>(p.segment, p.width - column);
  T sum = 0;
  if (row < p.rows && begin < end) {
    // Quads start at multiples of four of the whole tensor's index, whatever the row's.
    walk<false>(
        p.body, Position((begin & ~Position(3)) + 4 * lane), Position(4 * lanes), end,
        [&](Position at) {
          return Span{0, at < begin ? int(begin - at) : 0, int(least<Position>(4, end - at))};
        },
        [&](Span span, Quad<T> values) {
          const Quad<T> terms = within(span, values);
          sum += (terms.at[0] + terms.at[1]) + (terms.at[2] + terms.at[3]);
          LV_UNROLL
          for (int i = 0; i < 4; ++i) values.at[i] *= p.scale;
          p.each.store(span, values);
        });
  }
  if (p.each) return;
  sum = sum_threads(sum, lanes, reinterpret_cast<T*>(shared_memory));
  if (lane == 0 && row < p.rows) p.sums[row * gridDim.y + blockIdx.y] = sum * p.scale;
}

// The body that sums a contiguous array, such as an earlier launch's partial sums.
template <class T>
struct Terms {
  struct Layout {
    using Value = T;
    using Position = Index;
    using Rare = Absent<T>;
    static constexpr bool kGeneral = false, kWholeQuads = false;
    static constexpr int kBlocksPerMultiprocessor = 2;
    LV_DEVICE Position reorder(Position first) const { return first; }
  };
  static constexpr int kQuadsInFlight = 4;
  Layout layout;
  const T* terms;

  explicit Terms(const T* terms) : terms(terms) {}
  LV_DEVICE Quad<T> fetch(Span span) const {
    Quad<T> values;
    LV_UNROLL
    for (int i = 0; i < 4; ++i) values.at[i] = span.has(i) ? terms[span.first + i] : T(0);
    return values;
  }
  LV_DEVICE Quad<T> operator()(Span, Quad<T> values) const { return values; }
};

// Sums the body's values over `total` elements into those of `out`, an equal range for each. The
// segments, and so the order of additions, depend on the shape alone.
template <class Body>
void sum_rows(const Body& body, Index total, const Tensor& out, double scale, const Place& place) {
  using T = ValueOf<Body>;
  using Position = PositionOf<Body>;
  // One block takes a row of this many in less time than a second launch would add.
  constexpr Index kOneBlock = (std::is_same_v<Body, Terms<T>> ? 16 : 4) * kBlockElements;
  constexpr Index kMostSegments = 65535;  // the limit on a grid's y axis
  if (out.numel() == 0) return;
  const bool each = LayoutOf<Body>::kGeneral && out.numel() == total;
  const Index rows = each ? 1 : out.numel(), width = total / rows;
  // Threads take more of a huge tensor, so that one block can add up their blocks' sums.
  const Index quads = std::clamp<Index>(total >> 23, quads_per_thread(total), 8);
  Index segment = std::max(quads, ceil_div(width, kMostSegments * kBlockElements)) * kBlockElements;
  if (width <= kOneBlock && !each) segment = kOneBlock;
  const Index segments = std::max<Index>(ceil_div(width, segment), 1);
  // A row's threads read at least 128 adjacent bytes, if it has that many.
  int lane_bits = 0;
  while (lane_bits < kThreadBits && (lane_bits < 3 ? 4 : 4 * quads) << lane_bits < width) {
    ++lane_bits;
  }
  const bool last = each || segments == 1;
  T* const sums = last ? out.as<T>() : static_cast<T*>(place.allocate(rows * segments * sizeof(T)));
  start(reduce_rows<Body>,
        dim3(unsigned(ceil_div(rows, kThreads >> lane_bits)), unsigned(segments)),
        kThreads / kWarp * sizeof(T), place,
        Reduce<Body>{body, typename LayoutOf<Body>::Rare(each ? view_of(out) : View(), body.layout),
                     sums, Position(rows), Position(width), Position(segment), lane_bits,
                     T(last ? scale : 1)});
  if (!last) sum_rows(Terms<T>(sums), rows * segments, out, scale, place);
}

// The elements that each of `out`'s sums takes.
inline Index row_length(Index total, const Tensor& out) {
  return total / std::max<Index>(out.numel(), 1);
}

}  // namespace lv
