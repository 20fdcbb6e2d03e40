#include "cpu/phases.h"

#include <cstring>
#include <exception>
#include <mutex>

#include "cpu/cpu.h"
#include "saved.h"

namespace lv {
namespace {

using Part = Roles::Part;

std::string name_of(const Kernel& kernel) {
  return std::visit([](const auto& p) { return p.kName; }, kernel);
}

void narrow(Tensor& tensor, Range rows) {
  tensor.data = tensor.as<char>() + rows.begin * tensor.stride[0] * item_size(tensor.dtype);
  tensor.size[0] = rows.size();
}

// Most kernels need not know that they have only a slice of the batch.
template <class Arguments>
void launch(const Arguments& p, const Slice&) {
  lv::launch(p, 1);
}

// The tensor through which a network's backward kernel finds what its forward kernel left.
const Tensor* saved_by_network(const Kernel& kernel) {
  if (const auto* p = std::get_if<MlpBackward>(&kernel)) return &p->saved;
  if (const auto* p = std::get_if<GuidanceLossBackward>(&kernel)) return &p->saved;
  return nullptr;
}

template <class Accesses, class Test>
bool any_hazard(const Accesses& earlier, const Accesses& later, Test counts) {
  for (const auto& a : earlier) {
    for (const auto& b : later) {
      if ((a.writes || b.writes) && overlap(a, b) && counts(a, b)) return true;
    }
  }
  return false;
}

template <class Accesses>
bool any_hazard(const Accesses& earlier, const Accesses& later) {
  return any_hazard(earlier, later, [](const auto&, const auto&) { return true; });
}

// Whether a row of one kernel may touch what another row of the other does.
template <class Accesses>
bool any_hazard_across_rows(const Accesses& earlier, const Accesses& later) {
  return any_hazard(earlier, later, [](const auto& a, const auto& b) { return !share_rows(a, b); });
}

template <class Values>
void append(Values& to, const Values& more) {
  to.insert(to.end(), more.begin(), more.end());
}

}  // namespace

// With `on_rows`, only those of the row phase or, if `late`, only those of the phases after it.
Phases::Accesses Phases::accesses_of(const Roles& roles, bool on_rows, bool late) {
  Accesses accesses;
  for (const auto& [tensor, writes, part] : roles.uses) {
    const bool is_late = part == Part::total || part == Part::late;
    if (tensor->numel() == 0 || (on_rows && is_late != late)) continue;
    const bool by_row = on_rows && part == Part::rows;
    accesses.push_back({by_row ? Footprint::by_rows_of(*tensor) : Footprint::of(*tensor), writes});
  }
  return accesses;
}

void Phases::add(Kernel& kernel, const Adam* update) {
  Roles roles(kernel, batch_);
  Tensors updated = update ? update->parameters : Tensors{};
  for (Tensor& weight : updated) roles.uses.push_back({&weight, true, Part::late});
  const Accesses all = accesses_of(roles, false, false);
  const bool needs_rows = any_hazard(by_rows_, all), is_late = any_hazard(by_later_phases_, all);
  const bool starts_rows = std::holds_alternative<Gather>(kernel);
  if (batch_ && roles.splits && !is_late && (needs_rows || starts_rows) &&
      add_on_rows(kernel, roles, update)) {
    return;
  }
  WholeJob job{{name_of(kernel)}, [&kernel, update](int threads) {
                 if (update) return lv::launch(std::get<MlpBackward>(kernel), *update, threads);
                 std::visit([threads](const auto& p) { lv::launch(p, threads); }, kernel);
               }};
  if (update) job.names.push_back(Adam::kName);
  (needs_rows || is_late ? epilogue_ : prologue_).push_back(job);
  if (needs_rows || is_late) append(by_later_phases_, all);
}

bool Phases::add_on_rows(Kernel& kernel, const Roles& given, const Adam* update) {
  Roles roles = given;
  const Tensor* const saved = saved_by_network(kernel);
  const auto is_saved = [&](const Roles::Use& use) { return use.tensor == saved; };
  roles.uses.erase(std::remove_if(roles.uses.begin(), roles.uses.end(), is_saved),
                   roles.uses.end());
  const Accesses on_rows = accesses_of(roles, true, false);
  if (any_hazard_across_rows(by_rows_, on_rows)) return false;
  for (const Roles::Use& use : roles.uses) {
    if (use.part == Part::parts && use.tensor->size[0] * kRowUnit < batch_) return false;
  }
  if (saved || std::holds_alternative<MlpForward>(kernel) ||
      std::holds_alternative<GuidanceLossForward>(kernel)) {
    if (!add_network(kernel, update)) return false;
  } else {
    add_sliced(kernel, roles);
  }
  append(by_rows_, on_rows), append(by_later_phases_, accesses_of(roles, true, true));
  return true;
}

bool Phases::add_network(Kernel& kernel, const Adam* update) {
  const std::string name = name_of(kernel);
  const auto add_row_job = [&](PhasedNetwork* network, void (PhasedNetwork::*pass)(Range)) {
    row_jobs_.push_back({name, [=](Range rows, std::vector<Work>& work) {
                           work.push_back([=] { (network->*pass)(rows); });
                         }});
  };
  if (!saved_by_network(kernel)) {
    const auto* const guidance = std::get_if<GuidanceLossForward>(&kernel);
    auto made = guidance ? phased_network(*guidance) : phased_network(std::get<MlpForward>(kernel));
    if (!made) return false;
    PhasedNetwork* const network = networks_.emplace_back(std::move(made)).get();
    add_row_job(network, &PhasedNetwork::forward);
    if (guidance) {
      column_names_.push_back(name);
      epilogue_.push_back({{name}, [network](int) { network->finish_forward(); }});
    }
    return true;
  }
  for (const auto& own : networks_) {
    PhasedNetwork* const network = own.get();
    if (!network->take_backward(kernel, update)) continue;
    add_row_job(network, &PhasedNetwork::backward);
    if (std::holds_alternative<GuidanceLossBackward>(kernel)) {
      epilogue_.push_back({{name}, [network](int threads) { network->finish_backward(threads); }});
    } else {
      column_names_.push_back(name);
      if (update) column_names_.push_back(Adam::kName);
    }
    return true;
  }
  return false;
}

// A kernel that sums over its rows runs on each unit by itself, and leaves a sum for each.
void Phases::add_sliced(const Kernel& kernel, const Roles& roles) {
  const Index batch = batch_, units = ceil_div(batch, kRowUnit);
  bool by_unit = false;
  Tensor sums;
  for (const auto& [tensor, writes, part] : roles.uses) {
    by_unit = by_unit || part == Part::total || part == Part::parts;
    if (part == Part::parts)
      std::memset(tensor->data, 0, tensor->numel() * item_size(tensor->dtype));
    if (part != Part::total) continue;
    sums = {unit_sums_.emplace_back(units).data(), tensor->dtype, 1, {units}, {1}};
    const Sum total{sums, units, 1, *tensor};
    epilogue_.push_back({{Sum::kName}, [total](int) { lv::launch(total, 1); }});
  }
  const auto add_work = [=, &kernel](Range all, std::vector<Work>& work) {
    const Index step = by_unit ? kRowUnit : all.size();
    for (Index first = all.begin; first < all.end; first += step) {
      const Range rows{first, least(first + step, all.end)},
          unit{first / kRowUnit, first / kRowUnit + 1};
      Kernel own = kernel;
      for (const auto& [tensor, writes, part] : Roles(own, batch).uses) {
        if (part == Part::rows) narrow(*tensor, rows);
        if (part == Part::total)
          tensor->data = sums.as<char>() + unit.begin * item_size(sums.dtype);
        if (part == Part::parts)
          narrow(*tensor, unit), std::get<ReconstructionLossBackward>(own).parts = 1;
      }
      std::visit(
          [&](const auto& p) {
            work.push_back([p, slice = Slice{first, batch}] { launch(p, slice); });
          },
          own);
    }
  };
  row_jobs_.push_back({name_of(kernel), add_work});
}

// A share goes through the whole phase a block at a time, while that is in the thread's cache.
const std::vector<std::vector<Phases::Work>>& Phases::shares_for(int threads) {
  const int count = int(least<Index>(threads, ceil_div(batch_, kRowUnit)));
  const auto [found, is_new] = shares_.try_emplace(count, count);
  for (int i = 0; is_new && i < count; ++i) {
    const Range mine = share(batch_, i, count, kRowUnit);
    for (Index first = mine.begin, end; first < mine.end; first = end) {
      end = least(mine.end, (first / kBlock + 1) * kBlock);
      for (const RowJob& job : row_jobs_) job.add_work({first, end}, found->second[i]);
    }
  }
  return found->second;
}

void Phases::run(int threads) {
  for (const WholeJob& job : prologue_) job.run(threads);
  if (!row_jobs_.empty()) {
    double nanoseconds = 0;
    for (const auto& network : networks_)
      network->begin_step(), nanoseconds += network->nanoseconds();
    const int size = team_size(threads, nanoseconds);
    const auto& shares = shares_for(size);
    std::exception_ptr error;
    std::mutex error_mutex;
    parallel(size, [&](Team team) {
      try {
        for (std::size_t i = team.rank; i < shares.size(); i += team.size) {
          for (const Work& work : shares[i]) work();
        }
      } catch (...) {
        const std::lock_guard lock(error_mutex);
        error = std::current_exception();
      }
      team.sync();
      for (std::size_t i = 0; i < networks_.size() && !error; ++i)
        networks_[i]->sum_gradients(team);
    });
    if (error) std::rethrow_exception(error);
  }
  for (const WholeJob& job : epilogue_) job.run(threads);
}

std::vector<std::vector<std::string>> Phases::describe() const {
  std::vector<std::vector<std::string>> names;
  for (const WholeJob& job : prologue_) names.push_back(job.names);
  if (!row_jobs_.empty()) {
    names.push_back({"rows"});
    for (const RowJob& job : row_jobs_) names.back().push_back(job.name);
    names.push_back({"columns"}), append(names.back(), column_names_);
  }
  for (const WholeJob& job : epilogue_) names.push_back(job.names);
  return names;
}

}  // namespace lv
