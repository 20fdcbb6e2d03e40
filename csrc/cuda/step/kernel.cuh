// The kernels of a training step: each block runs its track's jobs on its own tiles.
#pragma once

#include "cuda/step/categorical_loss.cuh"
#include "cuda/step/gradient.cuh"
#include "cuda/step/guidance_loss.cuh"
#include "cuda/step/layer.cuh"
#include "cuda/step/map.cuh"
#include "cuda/step/pack.cuh"
#include "cuda/step/step_kernels.h"
#include "cuda/step/sum.cuh"
#include "cuda/step/update.cuh"
#include "cuda/step/warp.cuh"

namespace lv::step {

// With programmatic dependent launch, a block may start before the launch ahead of it has ended.
// Until this returns it may read only its records, which never change.
LV_DEVICE void wait_for_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;\n griddepcontrol.wait;" ::: "memory");
#endif
}

template <class T, Variant kVariant>
LV_DEVICE void run_job(const Tile& tile, const void* job, unsigned table_row) {
  constexpr bool kRows = kVariant == Variant::rows;
  const JobKind kind = tile.kind;
  if (kRows && kind == JobKind::layer) {
    run_layer<T>(*static_cast<const LayerJob*>(job), tile);
  } else if (kind == JobKind::map) {
    run_map<T, 1>(*static_cast<const MapJob*>(job), tile, table_row);
  } else if (kind == JobKind::vector_map) {
    run_map<T, 4>(*static_cast<const MapJob*>(job), tile, table_row);
  } else if (kind == JobKind::sum) {
    run_sum<T>(*static_cast<const SumJob*>(job), tile);
  } else if (kind == JobKind::pack) {
    run_pack<T>(*static_cast<const PackJob*>(job), tile);
  } else if constexpr (kRows) {
    if (kind == JobKind::direct_layer) {
      if constexpr (kHasTensorCores<T>) run_direct_layer(*static_cast<const LayerJob*>(job), tile);
    } else if (kind == JobKind::categorical_loss) {
      run_categorical_loss<T>(*static_cast<const CategoricalLossJob*>(job), tile);
    } else if (kind == JobKind::guidance_loss) {
      run_guidance_loss<T>(*static_cast<const GuidanceLossJob*>(job), tile);
    } else {
      run_warp<T>(*static_cast<const WarpJob*>(job), tile);
    }
  } else if (kind == JobKind::gradient) {
    run_gradient<T>(*static_cast<const GradientJob*>(job), tile, table_row);
  } else if (kind == JobKind::update) {
    run_update<T>(*static_cast<const UpdateJob*>(job), tile, table_row);
  } else if constexpr (kHasTensorCores<T>) {
    if (kind == JobKind::staged_layer) {
      run_staged_layer(*static_cast<const LayerJob*>(job), tile);
    } else {
      run_staged_gradient(*static_cast<const GradientJob*>(job), tile, table_row);
    }
  }
}

// Copies the block's records to shared memory, with each header made into the block's own tile.
LV_DEVICE void read_records(const BlockWork& work, const char* records, Tile* tiles) {
  using Words = Quad<std::uint32_t>;
  const int thread = threadIdx.x;
  if (thread < work.jobs) {
    Tile tile = reinterpret_cast<const JobHeader*>(records)[thread];
    const int tall = tile.first_row, wide = tile.first_column;
    tile.first_row = work.row_tile * tall, tile.rows = least(tall, tile.rows - tile.first_row);
    tile.first_column = work.column_tile * wide,
    tile.columns = least(wide, tile.columns - tile.first_column);
    tile.group = work.group, tile.part = work.part;
    tiles[thread] = tile;
  }
  LV_NO_UNROLL
  for (int i = work.jobs * int(sizeof(Tile) / sizeof(Words)) + thread;
       i < work.bytes / int(sizeof(Words)); i += kThreads) {
    reinterpret_cast<Words*>(tiles)[i] = reinterpret_cast<const Words*>(records)[i];
  }
  __syncthreads();
}

// Inlined, it makes the tile kernel spill.
static LV_OUT_OF_LINE void resolve_addresses(const BlockWork work, const Bases& bases,
                                             char* records) {
  const int* const places = reinterpret_cast<const int*>(records + work.bytes) - work.addresses;
  LV_NO_UNROLL
  for (int i = threadIdx.x; i < work.addresses; i += kThreads) {
    char*& address = reinterpret_cast<char**>(records)[places[i]];
    address = bases.at[base_of(address)] + offset_of(address);
  }
  __syncthreads();
}

template <class T, Variant kVariant>
__global__ void __launch_bounds__(kThreads, kVariant == Variant::tiles && sizeof(T) == 4 ? 2 : 1)
    run_tracks(const __grid_constant__ LaunchArguments launch) {
  const BlockWork own = launch.blocks[blockIdx.x];
  char* const records = scratch<char>() + launch.scratch_bytes;
  Tile* const tiles = reinterpret_cast<Tile*>(records);
  read_records(own, launch.records + own.offset, tiles);
  if (own.addresses) resolve_addresses(own, launch.bases, records);
  wait_for_previous_launch();
  const unsigned table_row = *launch.row;
  bool more = own.jobs > 0;
  LV_NO_UNROLL
  for (const Tile* tile = tiles; more; ++tile) {
    run_job<T, kVariant>(*tile, reinterpret_cast<const char*>(tile) + tile->offset, table_row);
    more = tile->then != Then::end;
    if (tile->then == Then::barrier) __syncthreads();
  }
  if (launch.next && threadIdx.x + blockIdx.x == 0) *launch.next = table_row + launch.advance;
}

template <class T, Variant kVariant>
StepKernel step_kernel() {
  return run_tracks<T, kVariant>;
}

}  // namespace lv::step
