// The jobs of a training step: the contract between the planner and the kernel.
//
// A job covers a domain of rows and columns, which is cut into tiles. A track is a list of jobs
// that a block runs on its own tile of each, with only __syncthreads between them. A launch runs
// several tracks side by side, and no block ever waits for another.
//
// A small job's time is the number of instructions that a warp issues for it, and a division shows
// in it. So the planner works out all that it can, and the kernel's thread layouts are shifts by
// logarithms, or "bits", and multiplications by inverses.
#pragma once

#include "cuda/block.h"
#include "kernels.h"

namespace lv::step {

// A single call's plan serves any tensors of the same shapes. So each address in its records is
// relative: it has the number of a base in its top bits, and a block adds that base before it
// starts. The jobs that a call may have list their fields, by which the planner finds the
// addresses.
constexpr int kMostBases = 64, kOffsetBits = 48;
struct Bases {
  char* at[kMostBases];
};
inline char* relative_address(int base, Index offset) {
  return reinterpret_cast<char*>((std::uintptr_t(base) << kOffsetBits) + offset);
}
LV_INLINE int base_of(const void* relative) {
  return reinterpret_cast<std::uintptr_t>(relative) >> kOffsetBits;
}
LV_INLINE Index offset_of(const void* relative) {
  return reinterpret_cast<std::uintptr_t>(relative) & ((std::uintptr_t(1) << kOffsetBits) - 1);
}

// Of the step's own dtype. `group` is the distance from one group's elements to the next group's.
struct Matrix {
  void* data = nullptr;
  int pitch = 0, group = 0;
  LV_FIELDS(data, pitch, group)

  LV_INLINE explicit operator bool() const { return data != nullptr; }
};

// Divides exactly while the dividend times the value has 31 bits.
struct Divisor {
  int value = 0;
  unsigned inverse = 0;  // 2^31 over the value, rounded up; with 0, every quotient is 0
};

LV_ENUM(JobKind, map, vector_map, sum, pack,
        // These run in the row kernel alone,
        layer, direct_layer, categorical_loss, guidance_loss, warp_forward, warp_backward,
        // and these in the tile kernel.
        staged_layer, gradient, staged_gradient, update)

// The row kernel takes a few rows through many jobs, and spends a whole multiprocessor's registers
// on loads in flight. The tile kernel has more blocks, and two of them fit on a multiprocessor.
enum class Variant { either, rows, tiles };

constexpr Variant variant_for(JobKind kind) {
  return kind < JobKind::layer          ? Variant::either
         : kind < JobKind::staged_layer ? Variant::rows
                                        : Variant::tiles;
}

// What a block does after a job.
enum class Then { next_job, barrier, end };

// A track's records are a header for each job, and then the jobs' own structs.
struct alignas(16) JobHeader {
  JobKind kind;
  int offset;  // of its struct, in bytes from this header
  Then then;
  int first_thread;  // independent small jobs start on different warps
  // The planner gives the domain's sizes, with a tile's sizes in place of the first row and column.
  // Each block turns its copy into its own tile.
  int first_row, rows, first_column, columns;
  int group, part;
};

// A map computes each element of its outputs from the same element of its inputs. It loads them all
// into slots, runs its instructions, and stores some slots. In a vector map, a slot holds four
// adjacent elements.
enum class Operation {
  multiply_add,  // a + b * c
  function,      // of the three inputs; the option is a Function
  noise,         // (the seed's words) -> the element's standard normal
  kl,           // (mu - prior_mu, logvar, prior_logvar) -> sigma, kl; the option is 0 with no prior
  kl_gradient,  // the same -> d_mu, d_logvar, d_prior_logvar
  nll,          // (output, target, spread) -> value, d_output, d_spread; the option is a Likelihood
  activate,     // (x, leaky slope) -> value, derivative; the option is an Activation
  one_hot,      // (label, count, first) -> whether first + label is the column; NaN for no class
  class_of,     // (label, count) -> index
  label_code,   // (index, place) -> code
  standardize,  // (x - shift, scale, reach) -> value, log Jacobian
  soft_floor,   // (x, floor) -> value, derivative
};

// Slots are given as bytes from the thread's first.
struct alignas(16) Instruction {
  Operation operation;
  int in[3], out[3];
  int option;
};

// Which row of an operand a row of the domain uses.
enum class RowSource { own, gathered, step };

struct alignas(16) MapOperand {
  char* data;
  unsigned pitch, step;  // in bytes, between rows and between columns
  int slot;
  RowSource rows;
  DType dtype;
  unsigned table_pitch;       // in bytes, between steps, besides the pitch
  const int* column_offsets;  // in elements, in place of `step`
  LV_FIELDS(data, pitch, step, slot, rows, dtype, table_pitch, column_offsets)
};

// A summed store has one sum for each so many columns.
constexpr int kSummedColumns = kWarp;

// The loads, the stores, the instructions and the constants follow it, in that order. The constants
// fill the first slots. A direct operand has the step's dtype, a pitch and a step alone; in a
// vector map it is also aligned. Direct ones come first, and summed ones last.
struct alignas(16) MapJob {
  int direct_loads, loads;
  int direct_stores, unsummed_stores, stores, instructions;
  int constants;  // a multiple of four
  int columns;    // of the domain
  Divisor lanes;  // threads for a row of the tile
  const Index* row_numbers;
  unsigned row_numbers_pitch;  // between steps
};

// out(r, c) = the sum over i < count of in[r * in.pitch + c * in.group + i * stride].
struct alignas(16) SumJob {
  Matrix in, out;
  int count, stride;
  int column_bits;     // of the tile
  int neighbour_bits;  // adjacent threads that take adjacent outputs
  int slice_bits;      // threads that share one output
  LV_FIELDS(in, out, count, stride, column_bits, neighbour_bits, slice_bits)
};

// Copies source[group][row][column], of any dtype and strides, to the forms that products read. The
// domain has the padded sizes, and is zero beyond the source's. `kept` is [group][column], as in
// UpdateJob. Each of the three matrices is optional.
struct alignas(16) PackJob {
  const void* source;
  DType dtype;
  Index group_stride, row_stride, column_stride;
  int rows, columns;
  int column_bits;  // of the tile
  Matrix kept, padded, transposed;
  LV_FIELDS(source, dtype, group_stride, row_stride, column_stride, rows, columns, column_bits,
            kept, padded, transposed)
};

// By multiply-adds, a team of threads has 4 x 4 elements of a product, and splits its summed axis.
constexpr int kTeamBits = 3, kTeam = 1 << kTeamBits;

// In a direct product on tensor cores, warps stand as (32 columns each) x bands (of 16 rows) x
// slices (of the summed axis).
struct WarpLayout {
  int across_bits, band_bits, slice_bits;
};

// A staged product on tensor cores has tiles of one or two squares of this size.
constexpr int kPanel = 64;

// Forward: output = activation(input @ weights + extra), and `slopes` gets the derivative.
// Backward: output = (input @ weights) * extra. `extra` and `slopes` are optional.
// `weights` is [columns][depth], except backward on tensor cores, where it is [depth][columns].
struct alignas(16) LayerJob {
  Matrix input, weights, output, extra, slopes;
  int depth;
  int chunk;              // how much of the depth a team or a slice takes
  Divisor group_columns;  // if each group has inputs of its own
  Divisor quads;          // for multiply-adds: fours of columns in a tile,
  int slice_bits;         // and the threads that share 4 x 4 elements
  int forward;
  WarpLayout warps;
  int tf32_terms;  // 1 or 3
  int is_aligned;  // whether the rows of the output, extra and slopes are whole aligned quads
  Activation activation;
  double leaky_slope;
  LV_FIELDS(input, weights, output, extra, slopes, depth, chunk, group_columns, quads, slice_bits,
            forward, warps, tf32_terms, is_aligned, activation, leaky_slope)
};

// What becomes of a tile of a parameter. Every part is optional. The gradient is multiplied by
// `scale` and goes to Adam; then the layers' copies of the parameter are made current.
struct alignas(16) UpdateJob {
  Matrix parameter;
  void *first, *second;  // Adam's moments, laid out as the parameter
  Matrix out;            // the padded copy of the parameter or, without a parameter, the gradient
  Matrix transposed;
  Matrix kept;            // [group][column]: where it is zero, so are the gradient and the copies
  Matrix given;           // the gradient, if it is in memory
  int parts, part_pitch;  // `given` is a sum of so many, and a gradient job may write one of them
  const void* scale;
  const double* schedule;
  double rate;
  unsigned schedule_pitch;  // between steps
  int is_aligned;           // whether the rows of all but `transposed` are whole aligned quads
  LV_FIELDS(parameter, first, second, out, transposed, kept, given, parts, part_pitch, scale,
            schedule, rate, schedule_pitch, is_aligned)
};

// The gradient is deltas^T @ inputs, summed over one part of the batch.
struct alignas(16) GradientJob {
  Matrix deltas, inputs;
  int depth, part_depth;
  int column_bits;  // of the tile
  int tf32_terms;
  UpdateJob update;
  LV_FIELDS(deltas, inputs, depth, part_depth, column_bits, tf32_terms, update)
};

// The domain's columns are those of the labels, and each is a group of `labels`, `mask` and
// `upstream`. `out` takes their losses or, if `upstream` is given, the gradient of `output`.
struct alignas(16) CategoricalLossJob {
  Matrix output, scores, labels, mask, upstream, out;
  const int* first;  // each column's first logit, and then the end
  double scale;      // on the gradient
  int ordinal, first_centre;
  int team_bits;  // threads that share a row's column
};

// Both cross-entropies of each row and attribute, and their gradients for an upstream one of 1.
struct alignas(16) GuidanceLossJob {
  Matrix z, slope, bias;
  Matrix labels, weight, guesses, d_guesses;  // an attribute is a group
  Matrix d_z, d_slope, d_bias;                // of the excitation, not yet summed over rows
  Matrix terms;      // its groups: excitation, inhibition, whether the label is 0, whether it is -1
  const int* first;  // each attribute's first coordinate, and then the end
  int rows;
  LV_FIELDS(z, slope, bias, labels, weight, guesses, d_guesses, d_z, d_slope, d_bias, terms, first,
            rows)
};

// The domain's columns are an image's elements. `in` is the output's gradient. `d_pose` has a group
// for each number of the pose, not yet summed over the elements.
struct alignas(16) WarpJob {
  Matrix image, pose, in, out, d_pose;
  int height, width;
};

struct alignas(16) BlockWork {
  int offset, bytes, jobs;  // of its track's records
  int row_tile, column_tile, group, part;
  // The records end with this many ints: the places, in words, of their relative addresses.
  int addresses;
};

struct LaunchArguments {
  const BlockWork* blocks;
  const char* records;
  int scratch_bytes;  // of shared memory, before the block's copy of its records
  // The row of the tables that this step uses is *row. The launch sets *next to it plus `advance`,
  // for a later launch to read.
  const int* row;
  int* next;
  int advance;
  Bases bases;
};

}  // namespace lv::step
