// The categorical likelihood. A column's few classes would not fill a vector, so a strip of rows is
// transposed and each lane takes one row. The exponentials take most of the time, so the forward
// pass leaves the gradient in `saved`, still transposed, and backward only scales it.
#include "math/categorical_loss.h"

#include <numeric>
#include <stdexcept>

#include "cpu/cpu.h"
#include "cpu/panel.h"
#include "cpu/tiles.h"

namespace lv {
namespace {

// Up to kLanes rows of a tensor, with one vector, a line, for each of their columns.
template <class T>
class Strip {
 public:
  static Index elements(Index width) { return 2 * width * kLanes<T>; }

  // Takes its elements from `memory`. An absent tensor reads as ones.
  Strip(const View& view, Index width, T*& memory)
      : view_(view), width_(width), lines_(memory), staged_(memory + width * kLanes<T>) {
    memory += elements(width);
    if (!view) std::fill_n(lines_, width * kLanes<T>, 1);
  }

  T* line(Index column) const { return lines_ + column * kLanes<T>; }
  Vec<T> operator[](Index column) const { return load(line(column)); }

  void read(Range rows) const {
    if (!view_) return;
    if (!is_dense()) lv::read(view_, rows.begin * width_, rows.size() * width_, staged_);
    transpose<true>(by_rows(rows), width_, rows.size(), width_, lines_, kLanes<T>);
  }
  void write(Range rows) const {
    if (!view_) return;
    transpose<false>(lines_, kLanes<T>, width_, rows.size(), by_rows(rows), width_);
    if (!is_dense()) lv::write(view_, rows.begin * width_, rows.size() * width_, staged_);
  }

 private:
  bool is_dense() const { return view_.dtype == dtype_of<T> && view_.contiguous(); }
  T* by_rows(Range rows) const {
    return is_dense() ? static_cast<T*>(view_.data) + rows.begin * width_ : staged_;
  }

  const View view_;
  const Index width_;
  T *const lines_, *const staged_;
};

// The `Column` of math/categorical_loss.h. What it keeps takes the place of its logits.
template <class T>
struct Column {
  using V = Vec<T>;

  int count;
  T* logits;
  const T *scores = nullptr, *centres = nullptr, *log_precisions = nullptr;

  template <class Body>
  LV_INLINE void for_classes(int begin, int end, Body body) const {
    V place = splat<V>(T(begin));
    for (int k = begin; k < end; ++k, place += T(1)) body(k, place);
  }
  LV_INLINE V logit(int k) const { return load(logits + Index(k) * kLanes<T>); }
  LV_INLINE T score(int k) const { return scores[k]; }
  LV_INLINE V centre() const { return load(centres); }
  LV_INLINE V log_precision() const { return load(log_precisions); }
  LV_INLINE void keep(int k, V x) const { store(logits + Index(k) * kLanes<T>, x); }
  template <class Compute>
  LV_INLINE V kept(int k, Compute) const {
    return logit(k);
  }
  static LV_INLINE V largest(V x) { return x; }
  static LV_INLINE V sum(V x) { return x; }
};

// Where a column's numbers stand in a row of the output. Only an ordinal one has the last two.
struct Places {
  Index column, first, count, centre, log_precision;
};

template <class Body>
LV_INLINE void for_columns(const Categories& p, Body body) {
  const Index centres = p.width() - 2 * p.ordinal;
  for (Index c = 0, first = 0; c < Index(p.classes.size()); first += p.classes[c++]) {
    body(Places{c, first, p.classes[c], centres + c, centres + p.ordinal + c});
  }
}

// Calls body(rows) on this thread's strips.
template <class T, class Body>
LV_INLINE void for_strips(Team team, Index rows, Body body) {
  const Range mine = team.share(rows, kLanes<T>);
  for (Index row = mine.begin; row < mine.end; row += kLanes<T>) {
    body(Range{row, least(row + kLanes<T>, mine.end)});
  }
}

// A thread's memory: a strip of the output's width, and three of the columns'.
template <class T>
Index thread_elements(const Categories& p) {
  return Strip<T>::elements(p.width() + 3 * p.classes.size());
}

// One column of a strip. Its gradient goes to `saved`, unless that is null, in lines of `rows`.
template <class T, bool kOrdinal>
__attribute__((flatten)) Vec<T> column_loss(const Strip<T>& output, const Places at,
                                            const T* scores, Vec<T> label, T* saved, int rows) {
  Column<T> column{int(at.count), output.line(at.first)};
  if (kOrdinal) {
    column.scores = scores + at.first, column.centres = output.line(at.centre);
    column.log_precisions = output.line(at.log_precision);
  }
  const Categorical<Vec<T>, kOrdinal, Column<T>> categorical(column, label);
  if (saved) {
    const auto save = [=](Index place, Vec<T> d) { store_first(saved + place * rows, d, rows); };
    const auto d = categorical.differentiate(splat<Vec<T>>(1),
                                             [=](int k, Vec<T> x) { save(at.first + k, x); });
    if (kOrdinal) save(at.centre, d.centre), save(at.log_precision, d.log_precision);
  }
  return categorical.nll();
}

template <class T>
void forward(const CategoricalLossForward& p, int threads) {
  using V = Vec<T>;
  const Categories& in = p.in;
  const Index all_rows = in.rows(), columns = in.classes.size(), each = thread_elements<T>(in);
  const bool keeps_cells = p.nll.ndim == in.output.ndim;
  threads = team_size(threads, 0.5 * in.output.numel());
  T* const memory =
      static_cast<T*>(workspace(sizeof(T) * (threads * each + all_rows + in.width())));
  T *const row_sums = memory + threads * each, *const scores = row_sums + all_rows;
  if (in.ordinal) read(View(in.scores), 0, in.scores.numel(), scores);
  prefer_huge_pages(p.saved);
  parallel(threads, [&](Team team) {
    T* own = memory + team.rank * each;
    const Strip<T> output(View(in.output), in.width(), own);
    const Strip<T> target(View(in.target, in.cells()), columns, own);
    const Strip<T> mask(View(in.mask, in.cells()), columns, own);
    const Strip<T> cells(keeps_cells ? View(p.nll) : View(), columns, own);
    for_strips<T>(team, all_rows, [&](Range rows) {
      output.read(rows), target.read(rows), mask.read(rows);
      T* const saved = p.saved ? p.saved.as<T>() + rows.begin * in.width() : nullptr;
      V sum{}, lost{};  // Kahan's summation, for rows of very many columns
      for_columns(in, [&](const Places at) {
        const auto loss = at.column < in.ordinal ? column_loss<T, true> : column_loss<T, false>;
        V nll = loss(output, at, scores, target[at.column], saved, int(rows.size()));
        nll = mask[at.column] != T(0) ? nll : V{};
        store(cells.line(at.column), nll * T(in.scale));
        const V term = nll - lost, next = sum + term;
        lost = next < T(INFINITY) ? next - sum - term : V{}, sum = next;
      });
      cells.write(rows), store_first(row_sums + rows.begin, sum, int(rows.size()));
    });
  });
  const Index results = keeps_cells ? 0 : p.nll.numel(), summed = results ? all_rows / results : 0;
  for (Index i = 0; i < results; ++i) {
    const double sum = std::accumulate(row_sums + i * summed, row_sums + (i + 1) * summed, 0.0);
    p.nll.as<T>()[i] = T(sum * in.scale);
  }
}

template <class T>
void backward(const CategoricalLossBackward& p, int threads) {
  using V = Vec<T>;
  const Categories& in = p.in;
  const Index columns = in.classes.size(), each = thread_elements<T>(in);
  threads = team_size(threads, 0.2 * in.output.numel());
  T* const memory = static_cast<T*>(workspace(sizeof(T) * threads * each));
  prefer_huge_pages(p.grad_output);
  parallel(threads, [&](Team team) {
    T* own = memory + team.rank * each;
    const Strip<T> grad(View(p.grad_output), in.width(), own);
    const Strip<T> upstream(View(p.grad_nll, in.cells(), Align::leading), columns, own);
    const Strip<T> mask(View(in.mask, in.cells()), columns, own);
    for_strips<T>(team, in.rows(), [&](Range rows) {
      upstream.read(rows), mask.read(rows);
      const T* const saved = p.saved.as<T>() + rows.begin * in.width();
      for_columns(in, [&](const Places at) {
        const V weight = upstream[at.column] * T(in.scale);
        const auto counts = mask[at.column] != T(0);
        const auto scale = [=, lines = grad.line(0), n = int(rows.size())](Index place) LV_LAMBDA {
          const V d = n == kLanes<T> ? load(saved + place * n) : load_first(saved + place * n, n);
          store(lines + place * kLanes<T>, counts ? weight * d : V{});
        };
        for (Index k = 0; k < at.count; ++k) scale(at.first + k);
        if (at.column < in.ordinal) scale(at.centre), scale(at.log_precision);
      });
      grad.write(rows);
    });
  });
}

}  // namespace

void launch(const CategoricalLossForward& p, int threads) {
  (p.in.output.is_double() ? forward<double> : forward<float>)(p, threads);
}

void launch(const CategoricalLossBackward& p, int threads) {
  if (!p.saved) {
    throw std::invalid_argument("categorical_loss_backward: saved must be given on the CPU");
  }
  if (p.grad_output) (p.in.output.is_double() ? backward<double> : backward<float>)(p, threads);
}

}  // namespace lv
