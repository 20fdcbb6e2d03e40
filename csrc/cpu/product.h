// C[m][n] = start + sum_k A(m, k) * B[k][n], for n < kBlock.
//
// A register tile is 6 rows of C by as many vectors as the register file allows. Each step loads
// one line of B and broadcasts 6 elements of A, so A may have any strides.
#pragma once

#include "cpu/panel.h"

namespace lv {

constexpr int kTileRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;
#endif
template <class T>
constexpr Index kTileColumns = kTileVectors * kLanes<T>;

template <class T>
struct Product {
  const T* a;
  Index a_row, a_step, a_jump;  // strides along m, along k, and from one kBlock of k to the next
  const T* b;                   // lines of kBlock, readable to a whole vector
  Index depth;
  T* c;
  Index c_row, columns;
  const T* bias;  // `start` for each row; null for zero
  bool add;       // `start` is C itself
};

template <class T, int height, int vectors>
void product_tile(const Product<T>& p, Index m, Index n) {
  constexpr int lanes = kLanes<T>;
  const Index a_row = p.a_row, a_step = p.a_step, c_row = p.c_row;
  T* const c = p.c + m * c_row + n;
  Vec<T> sum[height][vectors] = {};
  LV_UNROLL
  for (int i = 0; i < height; ++i) {
    LV_UNROLL
    for (int j = 0; j < vectors; ++j) __builtin_prefetch(c + i * c_row + j * lanes, 1);
  }
  // Weights come from far caches: each step asks for a little of what a later tile will read.
  const Index ahead = a_step == 1 ? height * a_row : 64 / sizeof(T) + height;
  const Index ahead_step = a_step == 1 ? a_row : 0;
  const T* b = p.b + n;
  for (Index k = 0; k < p.depth; k += kBlock) {
    const T* a = p.a + m * a_row + k / kBlock * p.a_jump;
    for (const T* end = b + least(kBlock, p.depth - k) * kBlock; b != end;
         b += kBlock, a += a_step) {
      const Index turn = reinterpret_cast<std::uintptr_t>(b) / (kBlock * sizeof(T)) % 8;
      __builtin_prefetch(a + ahead + turn * ahead_step, 0, 2);
      Vec<T> line[vectors];
      LV_UNROLL
      for (int j = 0; j < vectors; ++j) line[j] = load(b + j * lanes);
      LV_UNROLL
      for (int i = 0; i < height; ++i) {
        const Vec<T> factor = splat<Vec<T>>(a[i * a_row]);
        LV_UNROLL
        for (int j = 0; j < vectors; ++j) sum[i][j] += factor * line[j];
      }
    }
  }
  const int tail = int(least<Index>(lanes, p.columns - n - (vectors - 1) * lanes));
  const auto finish = [&](auto start, int last) LV_LAMBDA {
    LV_UNROLL
    for (int i = 0; i < height; ++i) {
      LV_UNROLL
      for (int j = 0; j < vectors; ++j) {
        T* to = c + i * c_row + j * lanes;
        const int count = j + 1 < vectors ? lanes : last;
        store_first(to, sum[i][j] + start(i, to, count), count);
      }
    }
  };
  const auto old = [](int, const T* to, int count) LV_LAMBDA { return load_first(to, count); };
  const auto bias = [from = p.bias, m](int i, const T*, int)
                        LV_LAMBDA { return from ? from[m + i] : T(0); };
  if (tail == lanes) return p.add ? finish(old, lanes) : finish(bias, lanes);
  p.add ? finish(old, tail) : finish(bias, tail);
}

template <class T, int... i>
void multiply(const Product<T>& p, Range rows, std::integer_sequence<int, i...>) {
  static constexpr void (*tiles[])(const Product<T>&, Index, Index) = {
      product_tile<T, i / kTileVectors + 1, i % kTileVectors + 1>...};
  const Index vectors = ceil_div(p.columns, kLanes<T>);
  for (Index m = rows.begin; m < rows.end;) {
    // Two tiles of four rows keep the multipliers busier than six and two.
    const Index left = rows.end - m, height = left > kTileRows + 2 ? kTileRows
                                              : left > kTileRows   ? 4
                                                                   : left;
    for (Index v = 0; v < vectors; v += kTileVectors) {
      const Index width = least<Index>(kTileVectors, vectors - v);
      tiles[(height - 1) * kTileVectors + width - 1](p, m, v * kLanes<T>);
    }
    m += height;
  }
}

template <class T>
void multiply(const Product<T>& p, Range rows) {
  multiply(p, rows, std::make_integer_sequence<int, kTileRows * kTileVectors>{});
}

// The same product for one column of B, where the vectors must run along k. a_step is 1.
template <class T>
void multiply_column(const Product<T>& p, Range rows, Index column) {
  constexpr int lanes = kLanes<T>, kAtOnce = 4, kDepth = 1024;
  alignas(64) T x[kDepth];
  for (Index first = 0; first < p.depth; first += kDepth) {
    const Index depth = least<Index>(kDepth, p.depth - first), whole = depth / lanes * lanes;
    for (Index k = 0; k < depth; ++k) x[k] = p.b[(first + k) * kBlock + column];
    const int tail = int(depth - whole);
    for (Index m = rows.begin; m < rows.end; m += kAtOnce) {
      const T* a[kAtOnce];
      Vec<T> sum[kAtOnce];
      LV_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        a[i] = p.a + least(m + i, rows.end - 1) * p.a_row + first;
        sum[i] = load_first(a[i] + whole, tail) * load_first(x + whole, tail);
      }
      for (Index k = 0; k < whole; k += lanes) {
        LV_UNROLL
        for (int i = 0; i < kAtOnce; ++i) sum[i] += load(a[i] + k) * load(x + k);
      }
      LV_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (m + i >= rows.end) break;
        T* line = p.c + (m + i) * p.c_row;
        if (first == 0 && column == 0) store(line, splat<Vec<T>>(p.bias ? p.bias[m + i] : 0));
        line[column] += sum_lanes(sum[i]);
      }
    }
  }
}

}  // namespace lv
