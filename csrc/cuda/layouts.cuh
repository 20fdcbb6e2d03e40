// How an elementwise kernel finds its elements. A kernel is written once, over a layout.
//
// General takes any dtype, strides and option, at the cost of branches, 64-bit indexes and twice
// the registers. Packed and Strided fix the dtypes at compile time, compute in float32 and leave
// out the rare options. Every layout names the same kinds of operand:
//
//   Input     the first input, and others of its dtype
//   Data      targets and spreads, which stay float32 under autocast
//   Upstream  the gradient of a reduced loss
//   Result    a contiguous result in the first input's dtype
//   Sums      a contiguous result in the arithmetic's dtype, which may be absent
//   Rare      an input or a result that only General has
#pragma once

#include <algorithm>
#include <vector>

#include "cuda/operand.cuh"

namespace lv {

// Each of a hundred kernels' launches makes several views. Inlined, they would take longer to
// compile than the kernels do.
template <class... Arguments>
__attribute__((noinline)) View view_of(const Arguments&... arguments) {
  return View(arguments...);
}

// A fetched quad that needs no decoding.
template <class T>
struct Decoded {
  Quad<T> values;
  LV_DEVICE Quad<T> decode() const { return values; }
};

// A fetched quad as it came from memory.
template <class Stored>
struct Encoded {
  QuadWords<Stored> words;
  LV_DEVICE Quad<float> decode() const { return widen_quad<float, Stored>(&words); }
};

// An operand that is known at compile time to be absent.
template <class T>
struct Absent {
  template <class... Unused>
  explicit Absent(const Unused&...) {}
  LV_INLINE explicit operator bool() const { return false; }
  template <class Location>
  LV_DEVICE Decoded<T> fetch(const Location&, T absent = 0) const {
    return {Quad<T>::filled(absent)};
  }
  LV_DEVICE void store(Span, Quad<T>) const {}
};

template <class T>
struct General {
  using Value = T;
  using Position = Index;
  static constexpr bool kGeneral = true, kWholeQuads = false, kHalves = false;
  static constexpr int kQuadsInFlight = 1, kBlocksPerMultiprocessor = 2;

  struct Input : Operand<T> {
    Input(const View& view, const General&) : Operand<T>(view) {}
  };
  using Data = Input;
  using Upstream = Input;
  using Result = Input;
  using Sums = Input;
  using Rare = Input;

  LV_DEVICE Position reorder(Position first) const { return first; }
  LV_DEVICE Span locate(Span span) const { return span; }
};

// An axis that is split off an index below 2^31 by a multiplication and a shift.
struct Axis {
  unsigned size, shift = 0, multiplier;

  explicit Axis(Index length) : size(unsigned(length)) {
    while (Index(1) << shift < length) ++shift;
    multiplier = unsigned(ceil_div(Index(1) << (31 + shift), length));
  }
  // Returns the place along this axis, and leaves the index over the outer axes.
  LV_DEVICE unsigned take_from(unsigned& index) const {
    const unsigned outer = __umulhi(2 * index, multiplier) >> shift, place = index - outer * size;
    index = outer;
    return place;
  }
};

// A call's tensors, by their kind of operand. Absent ones may be listed.
struct Operands {
  Index total;
  Index row;  // elements that the kernel sums together or apart from the next; else `total`
  std::vector<View> inputs, data, upstream, results, sums;

  Operands(Index total, Index row) : total(total), row(row) {}
};

// The fewest axes along which all of a call's inputs have even strides, innermost first.
struct Axes {
  static constexpr int kMost = 3;
  int count = 0;
  Index size[kMost] = {1, 1, 1};

  // `count` is 0 if they take more than kMost.
  explicit Axes(const Operands& call) {
    std::vector<Index> ends{call.total};
    for (const auto* views : {&call.inputs, &call.data, &call.upstream}) {
      for (const View& view : *views) {
        Index end = 1;
        for (int d = 0; d < view.ndim - 1; ++d) ends.push_back(end *= view.size[d]);
      }
    }
    std::sort(ends.begin(), ends.end());
    ends.erase(std::unique(ends.begin(), ends.end()), ends.end());
    if (ends.size() > kMost) return;
    count = int(ends.size());
    for (int d = 0; d < count; ++d) size[d] = ends[d] / (d ? ends[d - 1] : 1);
  }
  __attribute__((noinline)) Index stride(const View& view, int axis) const {
    Index step = 1;
    for (int d = 0; d < axis; ++d) step *= size[d];
    return axis < count ? view.offset(step) : 0;
  }
};

template <class Stored, bool kWhole, bool kOptional = false>
class Contiguous {
 public:
  template <class Layout>
  Contiguous(const View& view, const Layout&) : data_(static_cast<Stored*>(view.data)) {}
  LV_INLINE explicit operator bool() const { return !kOptional || data_; }

  LV_DEVICE void store(Span span, Quad<float> values) const {
    if (!*this) return;
    Stored* const to = data_ + unsigned(span.first);
    if (kWhole || span.whole()) {
      store_quad(to, values);
    } else {
      LV_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (span.has(i)) to[i] = Stored(values.at[i]);
      }
    }
  }

 private:
  Stored* data_;
};

template <class Stored, bool kWhole>
struct Specialised {
  using Value = float;
  using Position = unsigned;
  static constexpr bool kGeneral = false, kWholeQuads = kWhole, kHalves = sizeof(Stored) == 2;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 750
  static constexpr int kBlocksPerMultiprocessor = 4;  // all that it holds
#else
  static constexpr int kBlocksPerMultiprocessor = 5;  // which allows 48 registers
#endif

  using Result = Contiguous<Stored, kWhole>;
  using Sums = Contiguous<float, kWhole, true>;
  using Rare = Absent<float>;
};

// Rows of whole, aligned quads, with a pitch for each operand: 0 for one that all rows share.
template <class Stored, class StoredData>
struct Packed : Specialised<Stored, true> {
  static constexpr int kQuadsInFlight = 2;
  struct Location {
    unsigned row, column;
  };

  template <class Element>
  struct Rows {
    const Element* data;
    unsigned pitch;

    Rows(const View& view, const Packed& layout)
        : data(static_cast<const Element*>(view.data)), pitch(layout.axes.stride(view, 1)) {}
    LV_INLINE explicit operator bool() const { return true; }
    LV_DEVICE Encoded<Element> fetch(Location at) const {
      return {*reinterpret_cast<const QuadWords<Element>*>(data + (at.row * pitch + at.column))};
    }
  };
  using Input = Rows<Stored>;
  using Data = Rows<StoredData>;
  // One value for each row.
  struct Upstream : Rows<float> {
    using Rows<float>::Rows;
    LV_DEVICE Decoded<float> fetch(Location at) const {
      return {Quad<float>::filled(this->data[at.row * this->pitch])};
    }
  };

  Axes axes;
  Axis columns;

  explicit Packed(const Axes& axes) : axes(axes), columns(axes.size[0]) {}
  LV_DEVICE unsigned reorder(unsigned first) const { return first; }
  LV_DEVICE Location locate(Span span) const {
    unsigned row = unsigned(span.first);
    const unsigned column = columns.take_from(row);
    return {row, column};
  }
};

// Three axes with any strides, read an element at a time: rows of an odd length, channels-last
// images, or a spread for each channel.
template <class Stored, class StoredData>
struct Strided : Specialised<Stored, false> {
  static constexpr int kQuadsInFlight = 1;
  struct Location {
    unsigned place[4][Axes::kMost];
  };

  template <class Element>
  struct Elements {
    const Element* data;
    unsigned stride[Axes::kMost];

    Elements(const View& view, const Strided& layout)
        : data(static_cast<const Element*>(view.data)) {
      for (int d = 0; d < Axes::kMost; ++d) stride[d] = unsigned(layout.axes.stride(view, d));
    }
    LV_INLINE explicit operator bool() const { return true; }
    LV_DEVICE Decoded<float> fetch(const Location& at) const {
      Quad<float> values;
      LV_UNROLL
      for (int i = 0; i < 4; ++i) {
        const unsigned* const place = at.place[i];
        values.at[i] =
            float(data[place[0] * stride[0] + place[1] * stride[1] + place[2] * stride[2]]);
      }
      return {values};
    }
  };
  using Input = Elements<Stored>;
  using Data = Elements<StoredData>;
  using Upstream = Elements<float>;

  Axes axes;
  Axis inner, middle;
  unsigned last;
  int run_bits;  // 0 for the plain order
  Axis runs;

  Strided(const Axes& axes, const Operands& call)
      : axes(axes),
        inner(axes.size[0]),
        middle(axes.size[1]),
        last(unsigned(call.total - 1)),
        run_bits(run_bits_for(axes, call)),
        runs(axes.size[0] >> run_bits) {}

  // Results are contiguous along the inner axis, but channels-last inputs along the middle one. So
  // threads take a short run of each channel in turn, and a warp's loads and stores both fill whole
  // sectors. That permutes the quads of an image, which must therefore lie within one summed row.
  static int run_bits_for(const Axes& axes, const Operands& call) {
    const Index pixels = axes.size[0], image = pixels * axes.size[1];
    if (axes.stride(call.inputs[0], 1) != 1 || call.row % image != 0) return 0;
    return pixels % 16 == 0 ? 4 : pixels % 8 == 0 ? 3 : pixels % 4 == 0 ? 2 : 0;
  }
  LV_DEVICE unsigned reorder(unsigned first) const {
    if (run_bits == 0) return first;
    unsigned image = first >> run_bits;
    const unsigned channel = middle.take_from(image), run = runs.take_from(image);
    return (image * middle.size + channel) * inner.size + (run << run_bits) +
           (first & ((1u << run_bits) - 1));
  }
  // Elements past the tensor's end read its last one.
  LV_DEVICE Location locate(Span span) const {
    Location at;
    LV_UNROLL
    for (int i = 0; i < 4; ++i) {
      unsigned index = least(unsigned(span.first) + i, last);
      at.place[i][0] = inner.take_from(index);
      at.place[i][1] = middle.take_from(index);
      at.place[i][2] = index;
    }
    return at;
  }
};

// What an operand's `fetch` gives.
template <class Layout, class Source>
using FetchedFrom =
    decltype(std::declval<Source>().fetch(std::declval<Layout>().locate(std::declval<Span>())));

enum class LayoutKind { general, packed, strided };

// For a call with no rare option, whose data have `data_dtype`.
inline LayoutKind layout_for(const Operands& call, const Axes& axes, DType data_dtype) {
  // Positions have 32 bits, and a thread looks two steps past the end.
  constexpr Index kMostElements = Index(1) << 30, kMostOffset = Index(1) << 32;
  if (call.total > kMostElements || axes.count == 0) return LayoutKind::general;
  bool fits = true, packs = axes.count <= 2 && axes.size[0] % 4 == 0 && call.row % 4 == 0;
  const auto is_aligned = [](const View& view) {
    return reinterpret_cast<std::uintptr_t>(view.data) % (4 * item_size(view.dtype)) == 0;
  };
  const auto each = [&](const std::vector<View>& views, DType dtype, auto look_at) {
    for (const View& view : views) {
      if (!view) continue;
      fits &= view.dtype == dtype && view.offset(call.total - 1) < kMostOffset;
      for (int d = 0; d < view.ndim; ++d) fits &= view.stride[d] >= 0;
      look_at(view);
    }
  };
  const auto in_quads = [&](const View& view) {
    packs &= view.stride[0] == 1 && axes.stride(view, 1) % 4 == 0 && is_aligned(view);
  };
  const auto written = [&](const View& view) { fits &= is_aligned(view); };
  each(call.inputs, call.inputs[0].dtype, in_quads);
  each(call.data, data_dtype, in_quads);
  each(call.upstream, DType::f32, [&](const View& view) { packs &= view.stride[0] == 0; });
  each(call.results, call.inputs[0].dtype, written);
  each(call.sums, DType::f32, written);
  return !fits ? LayoutKind::general : packs ? LayoutKind::packed : LayoutKind::strided;
}

// Calls body with the quickest layout that holds the call. Only a kernel that has Data is compiled
// for a second dtype.
template <bool kHasData, class Body>
void with_layout(const Operands& call, bool has_rare_option, Body body) {
  const DType dtype = call.inputs[0].dtype;
  if (dtype == DType::f64) return body(General<double>{});
  if (has_rare_option || call.total == 0) return body(General<float>{});
  const bool mixed = kHasData && call.data[0].dtype != dtype;
  const Axes axes(call);
  const LayoutKind kind = layout_for(call, axes, mixed ? DType::f32 : dtype);
  const auto with_types = [&](auto stored, auto data) {
    using Stored = decltype(stored);
    using StoredData = decltype(data);
    if (kind == LayoutKind::packed) return body(Packed<Stored, StoredData>(axes));
    body(Strided<Stored, StoredData>(axes, call));
  };
  const auto with_type = [&](auto stored) {
    if constexpr (kHasData) {
      if (mixed) return with_types(stored, float{});
    }
    with_types(stored, stored);
  };
  if (kind != LayoutKind::general) {
    if (dtype == DType::f32) return with_type(float{});
    if (dtype == DType::bf16) return with_type(__nv_bfloat16{});
    if (dtype == DType::f16) return with_type(__half{});
  }
  body(General<float>{});
}

}  // namespace lv
