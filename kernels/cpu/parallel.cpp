#include "halfstep/kernels/cpu/parallel.h"

#include <atomic>
#include <cmath>
#include <cstdlib>
#include <exception>
#include <vector>

#include "halfstep/core/check.h"
#include "halfstep/kernels/comm/network.h"
#include "halfstep/kernels/cpu/cgroup.h"
#include "halfstep/kernels/cpu/contention.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace halfstep {
namespace {

std::atomic<int> chosen_threads = 0;
thread_local bool uses_one_thread = false;

}  // namespace

void set_num_threads(int count) {
  require(count >= 1 && count <= 4096, "set_num_threads: the count must be from 1 to 4096, got {}", count);
  chosen_threads = count;
}

int num_threads() {
#ifdef _OPENMP
  if (const int chosen = chosen_threads; chosen > 0) return chosen;
  static const double quota = std::getenv("OMP_NUM_THREADS") != nullptr
                                  ? kernels::cpu::CgroupLimits().cores
                                  : std::ceil(kernels::cpu::read_cgroup_limits().cores);
  return static_cast<int>(std::min<double>(omp_get_max_threads(), quota));
#else
  return 1;
#endif
}

void kernels::share_cores(int processes) {
  if (chosen_threads > 0 || std::getenv("OMP_NUM_THREADS") != nullptr) return;
  chosen_threads = std::max(num_threads() / processes, 1);
}

namespace kernels::cpu {

int apply_thread_count() {
#ifdef _OPENMP
  const bool is_alone = uses_one_thread || omp_in_parallel() != 0 || omp_get_max_active_levels() == 0;
  const int count = is_alone ? 1 : std::min(num_threads(), omp_get_thread_limit());
  omp_set_dynamic(0);
  omp_set_num_threads(count);
  return count;
#else
  return 1;
#endif
}

OneThread::OneThread(bool on) : was_on_(uses_one_thread), threads_(apply_thread_count()) {
  uses_one_thread = was_on_ || on;
  apply_thread_count();
}

OneThread::~OneThread() {
  uses_one_thread = was_on_;
#ifdef _OPENMP
  omp_set_num_threads(threads_);
#endif
}

void run_on_threads(std::int64_t count, std::int64_t grain, const RangeBody& body) {
  const int threads = apply_thread_count();
  run_on_team(threads, threads_with_a_core(threads), count, grain, body);
}

void run_on_team(int threads, [[maybe_unused]] int running, std::int64_t count, std::int64_t grain,
                 const RangeBody& body) {
  const std::int64_t grains = ceil_div(count, grain);
  const std::int64_t parts = std::min<std::int64_t>(grains, threads);
  // Cores are seldom equally fast. So a part is done in slices, and a thread that is through helps with the next part.
  const std::int64_t slices = parts > 1 ? std::min<std::int64_t>(grains / parts, 16) : 1;
  const auto start_of = [&](std::int64_t slice) { return std::min(count, grains * slice / (parts * slices) * grain); };
  std::vector<std::atomic<std::int64_t>> taken(parts);
  std::exception_ptr failure;
#pragma omp parallel for schedule(static) num_threads(running) if (parts > 1)
  for (std::int64_t part = 0; part < parts; ++part) {
    try {
      for (const std::int64_t owner : {part, (part + 1) % parts}) {
        for (std::int64_t i = taken[owner]++; i < slices; i = taken[owner]++) {
          body(start_of(owner * slices + i), start_of(owner * slices + i + 1));
        }
      }
    } catch (...) {
#pragma omp critical(halfstep_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

std::int64_t widest_share(std::int64_t count, std::int64_t multiple) {
  return ceil_div(std::max<std::int64_t>(count, 1), multiple * num_threads()) * multiple;
}

std::string to_string(Isa isa) { return isa == Isa::avx512 ? "avx512" : (isa == Isa::avx2 ? "avx2" : "portable"); }

Isa find_isa() {
  Isa best = Isa::portable;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) best = Isa::avx2;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    best = Isa::avx512;
  }
#endif
  const char* cap = std::getenv("HALFSTEP_MAX_ISA");
  for (const Isa allowed : {Isa::portable, Isa::avx2}) {
    if (cap != nullptr && to_string(allowed) == cap) best = std::min(best, allowed);
  }
  return best;
}

}  // namespace kernels::cpu
}  // namespace halfstep
