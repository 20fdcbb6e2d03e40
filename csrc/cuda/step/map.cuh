// Runs a map job: any run of elementwise kernels, as a short program on slots in shared memory.
// Each thread has slots of its own, so nothing here needs a barrier.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/step/map_operations.cuh"

namespace lv::step {

// A thread's kWidth adjacent elements, of which the first `live` are inside the tile.
template <class T, int kWidth>
struct MapElements {
  using Slot = typename Slots<T, kWidth>::Slot;
  unsigned row, gathered_row, table_row, column;
  int live;

  static LV_DEVICE char* address(const MapOperand& operand, unsigned own_row, unsigned own_column) {
    return in_global(operand.data + std::uint64_t(own_row) * operand.pitch +
                     std::uint64_t(own_column) * operand.step);
  }
  LV_DEVICE char* address(const MapOperand& operand) const {
    const RowSource rows = operand.rows;
    return address(operand,
                   rows == RowSource::own    ? row
                   : rows == RowSource::step ? table_row
                                             : gathered_row,
                   column);
  }

  LV_DEVICE void start_direct_load(const MapOperand& operand, Slot& slot) const {
    const char* const from = address(operand);
    unrolled<sizeof(Slot) / alignof(Slot)>([&](int i) {
      const int offset = i * alignof(Slot);
      __pipeline_memcpy_async(reinterpret_cast<char*>(&slot) + offset, from + offset,
                              alignof(Slot));
    });
  }

  LV_DEVICE void locate(const MapOperand& operand, char* (&addresses)[kWidth]) const {
    char* const first = address(operand) + std::uint64_t(table_row) * operand.table_pitch;
    unrolled<kWidth>([&](int i) { addresses[i] = first + i * operand.step; });
    if (!operand.column_offsets) return;
    const int size = item_size(operand.dtype), *const offsets =
                                                   in_global(operand.column_offsets) + column;
    unrolled<kWidth>([&](int i) { addresses[i] += i < live ? Index(offsets[i]) * size : 0; });
  }

  LV_DEVICE void load(const MapOperand operand, Slot& slot) const {
    char* from[kWidth];
    locate(operand, from);
    if (operand.dtype == dtype_of<T>) {
      return unrolled<kWidth>([&](int i) {
        if (i == 0 || i < live) __pipeline_memcpy_async(&slot.at[i], in_global(from[i]), sizeof(T));
      });
    }
    with_stored_type(operand.dtype, [&](auto stored) {
      decltype(stored) loaded[kWidth] = {};
      unrolled<kWidth>([&](int i) {
        if (i == 0 || i < live)
          loaded[i] = *in_global(reinterpret_cast<const decltype(stored)*>(from[i]));
      });
      Slot values;
      unrolled<kWidth>([&](int i) { values.at[i] = widen<T>(loaded[i]); });
      slot = values;
    });
  }

  static LV_DEVICE void write(char* to, DType dtype, T value) {
    lv::write(in_global(to), dtype, 0, value);
    if (dtype == DType::boolean) *in_global(to) = value != 0;
  }

  LV_DEVICE void store(const MapOperand operand, const Slot values) const {
    char* to[kWidth];
    locate(operand, to);
    unrolled<kWidth>([&](int i) {
      if (i == 0 || i < live) write(to[i], operand.dtype, values.at[i]);
    });
  }

  // Every thread of the warp must call it. A row has `lanes` of them.
  LV_DEVICE void store_sum(const MapOperand& operand, const Slot& slot, int lanes) const {
    T sum = 0;
    unrolled<kWidth>([&](int i) { sum += i < live ? slot.at[i] : T(0); });
    LV_UNROLL
    for (int step = kSummedColumns / kWidth / 2; step > 0; step /= 2) {
      if (step < lanes) sum += __shfl_down_sync(0xFFFFFFFFu, sum, step);
    }
    if (live > 0 && column % kSummedColumns == 0) {
      *reinterpret_cast<T*>(address(operand, row, column / kSummedColumns)) = sum;
    }
  }
};

template <class T, int kWidth>
LV_DEVICE void run_map(const MapJob& record, const Tile tile, unsigned table_row) {
  using Slot = typename Slots<T, kWidth>::Slot;
  const int thread = thread_in(tile), end = tile.rows * record.lanes.value;
  if ((thread & -kWarp) >= end) return;
  const MapJob job = record;
  const auto* const loads = reinterpret_cast<const MapOperand*>(&record + 1);
  const auto* const stores = loads + job.loads;
  const auto* const instructions = reinterpret_cast<const Instruction*>(stores + job.stores);
  const auto* const constants = reinterpret_cast<const Quad<T>*>(instructions + job.instructions);
  // This is threadIdx.x, which the compiler would read again, slowly, at each use.
  const Slots<T, kWidth> slots((thread + tile.first_thread) & (kThreads - 1));
  const auto gathered_row = [&](int i) {
    if (!job.row_numbers || i >= end) return 0u;
    return unsigned(in_global(
        job.row_numbers)[table_row * job.row_numbers_pitch + tile.first_row + i / job.lanes]);
  };
  unsigned next_row = gathered_row(thread);
  LV_NO_UNROLL
  for (int first = 0; first < job.constants; first += 4) {
    const Quad<T> values = constants[first >> 2];
    unrolled<4>([&](int k) { slots[(first + k) * slots.kPitch] = Slot::filled(values.at[k]); });
  }

  // A warp stays together, for its sums.
  LV_NO_UNROLL
  for (int i = thread; (i & -kWarp) < end; i += kThreads) {
    const int r = i / job.lanes, c = (i - r * job.lanes.value) * kWidth,
              live = i < end ? tile.columns - c : 0;
    const MapElements<T, kWidth> elements{unsigned(tile.first_row + r), next_row, table_row,
                                          unsigned(tile.first_column + c), live};
    next_row = gathered_row(i + kThreads);
    if (live > 0) {
      const MapOperand* operand = loads;
      LV_UNROLL_BY(2)
      for (int left = live >= kWidth ? job.direct_loads : 0; left > 0; --left, ++operand) {
        elements.start_direct_load(*operand, slots[operand->slot]);
      }
      LV_NO_UNROLL
      for (; operand < stores; ++operand) elements.load(*operand, slots[operand->slot]);
      __pipeline_commit();
      Instruction next = *instructions;  // the record has room for one more than there are
      __pipeline_wait_prior(0);
      LV_NO_UNROLL
      for (int n = 1; n <= job.instructions; ++n) {
        const Instruction instruction = next;
        next = instructions[n];
        run_instruction(instruction, slots, elements.row, elements.column, job.columns, live);
      }
      LV_NO_UNROLL
      for (int left = live >= kWidth ? job.direct_stores : 0; left > 0; --left, ++operand) {
        *reinterpret_cast<Slot*>(elements.address(*operand, elements.row, elements.column)) =
            slots[operand->slot];
      }
      LV_NO_UNROLL
      for (; operand < stores + job.unsummed_stores; ++operand)
        elements.store(*operand, slots[operand->slot]);
    }
    LV_NO_UNROLL
    for (int s = job.unsummed_stores; s < job.stores; ++s)
      elements.store_sum(stores[s], slots[stores[s].slot], job.lanes.value);
  }
}

}  // namespace lv::step
