// The categorical likelihood, with a team of threads for each row and column. The columns' places
// travel in the kernel's parameters, so nothing is uploaded and a graph can capture the launch.
#include "cuda/categorical_loss.cuh"
#include "cuda/elementwise.cuh"

namespace lv {
namespace {

constexpr int kMostColumns = 512;  // in one launch
constexpr int kClassesForThread = 4;

template <class T>
struct Arguments {
  View rows;  // of the output: the first element of each
  Index step;
  View target, scores, mask, upstream;
  T* terms;  // the forward pass's result
  void* grad_output;
  DType grad_dtype;
  T scale;
  Index cells, width, all_columns;
  int first_column, columns, ordinal, team_bits;
  int first[kMostColumns + 1];
};

template <class T, bool kForward>
__global__ void __launch_bounds__(kThreads, 2)
    categorical_loss(const __grid_constant__ Arguments<T> p) {
  const int lanes = 1 << p.team_bits, teams = kThreads >> p.team_bits;
  for (Index base = Index(blockIdx.x) * teams; base < p.cells; base += Index(gridDim.x) * teams) {
    const Index task = base + (threadIdx.x >> p.team_bits);
    const bool live = task < p.cells;
    const Index row = live ? task / p.columns : 0, start = p.rows.offset(row);
    const int own = live ? int(task - row * p.columns) : 0, c = p.first_column + own;
    const Index cell = row * p.all_columns + c;
    const auto logit = [&](int place) {
      return with_stored_type(p.rows.dtype, [&](auto stored) {
        return widen<T>(static_cast<const decltype(stored)*>(p.rows.data)[start + place * p.step]);
      });
    };
    const auto score = [&](int place) { return read<T>(p.scores, place); };
    const TeamColumn<T, decltype(logit), decltype(score)> column{
        p.first[own],
        live ? p.first[own + 1] - p.first[own] : 0,
        live && c < p.ordinal ? int(p.width) - 2 * p.ordinal + c : -1,
        p.ordinal,
        int(threadIdx.x) & (lanes - 1),
        lanes,
        logit,
        score};
    const T label = read<T>(p.target, cell);
    const bool counts = !p.mask || read<T>(p.mask, cell) != 0;
    if constexpr (kForward) {
      const T nll = column.nll(label);
      if (live && column.lane == 0) p.terms[cell] = counts ? nll : T(0);
    } else {
      column.differentiate(label, p.scale * read<T>(p.upstream, cell), counts, [&](int place, T d) {
        write(p.grad_output, p.grad_dtype, row * p.width + place, d);
      });
    }
  }
}

// Completes the arguments, which hold the results, and launches the kernel on every column.
template <class T, bool kForward>
void start_on_columns(const Categories& in, Arguments<T>& p, const Place& place) {
  Tensor starts = in.output;
  p.step = starts.stride[--starts.ndim], p.rows = View(starts);
  p.target = View(in.target, in.cells()), p.mask = View(in.mask, in.cells());
  p.scores = View(in.scores), p.scale = T(in.scale), p.ordinal = int(in.ordinal);
  p.width = in.width(), p.all_columns = in.classes.size();
  while (p.team_bits < kWarpBits && (kClassesForThread << p.team_bits) * p.all_columns < p.width) {
    ++p.team_bits;
  }
  for (; p.first_column < p.all_columns; p.first_column += p.columns) {
    p.first[0] = p.first[p.columns];
    p.columns = int(least<Index>(kMostColumns, p.all_columns - p.first_column));
    for (int c = 0; c < p.columns; ++c) {
      p.first[c + 1] = p.first[c] + int(in.classes[p.first_column + c]);
    }
    p.cells = in.rows() * p.columns;
    start(categorical_loss<T, kForward>, blocks_for(p.cells, kThreads >> p.team_bits), 0, place, p);
  }
}

template <class T>
void forward(const CategoricalLossForward& p, const Place& place) {
  const Index cells = p.in.cells().numel();
  const bool keeps_cells = p.nll.numel() == cells && p.in.scale == 1;
  const Tensor terms{
      keeps_cells ? p.nll.data : place.allocate(cells * sizeof(T)), dtype_of<T>, 1, {cells}, {1}};
  Arguments<T> arguments{};
  arguments.terms = terms.as<T>();
  start_on_columns<T, true>(p.in, arguments, place);
  if (keeps_cells) return;
  sum_rows(Terms<T>(terms.as<T>()), cells, p.nll, p.in.scale, place);
}

template <class T>
void backward(const CategoricalLossBackward& p, const Place& place) {
  Arguments<T> arguments{};
  arguments.upstream = View(p.grad_nll, p.in.cells(), Align::leading);
  arguments.grad_output = p.grad_output.data, arguments.grad_dtype = p.grad_output.dtype;
  start_on_columns<T, false>(p.in, arguments, place);
}

}  // namespace

void launch(const CategoricalLossForward& p, const Place& place) {
  (p.in.output.is_double() ? forward<double> : forward<float>)(p, place);
}

void launch(const CategoricalLossBackward& p, const Place& place) {
  if (p.grad_output) (p.in.output.is_double() ? backward<double> : backward<float>)(p, place);
}

}  // namespace lv
