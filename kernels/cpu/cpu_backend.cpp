#include "halfstep/kernels/cpu/cpu_backend.h"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <utility>

#include "halfstep/core/check.h"
#include "halfstep/kernels/cpu/cgroup.h"
#include "halfstep/kernels/cpu/onednn/onednn.h"
#include "halfstep/kernels/cpu/parallel.h"
#include "halfstep/kernels/cpu/simd/eigen.h"

namespace halfstep::kernels::cpu {
namespace {

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name")) return line.substr(line.find(':') + 2);
  }
  return "processor";
}

}  // namespace

void* CpuBackend::allocate(std::size_t bytes) {
  constexpr std::size_t cache_line = 64;
  constexpr std::size_t huge_page = 2 << 20;
  void* data = nullptr;
  if (posix_memalign(&data, bytes >= huge_page ? huge_page : cache_line, bytes) != 0) return nullptr;
#ifdef MADV_HUGEPAGE
  if (bytes >= huge_page) madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}

void CpuBackend::free(void* data) noexcept { std::free(data); }

void CpuBackend::trim() noexcept {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void CpuBackend::drop_plans() { onednn::drop_plans(); }

// Linux promises more memory than it has and then kills the process, so stop short of the machine's or the cgroup's.
std::size_t CpuBackend::capacity() const {
  static const std::size_t usable = [] {
    constexpr double code_and_plans = 256 << 20;
    const auto machine = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    const double total = std::min(machine, read_cgroup_limits().bytes);
    return static_cast<std::size_t>(std::clamp(total - code_and_plans, 0.5 * total, 0.9 * total));
  }();
  return usable;
}

void CpuBackend::copy_from_host(void* data, const void* host, std::size_t bytes) { std::memcpy(data, host, bytes); }
void CpuBackend::copy_to_host(void* host, const void* data, std::size_t bytes) { std::memcpy(host, data, bytes); }
void CpuBackend::fill_zero(void* data, std::size_t bytes) { std::memset(data, 0, bytes); }

void CpuBackend::copy_within(void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }
void CpuBackend::copy_ahead(void* data, const void* host, std::size_t bytes) { std::memcpy(data, host, bytes); }

void CpuBackend::begin_capture() { fail("the CPU has no graphs"); }
Graph CpuBackend::end_capture() { fail("the CPU has no graphs"); }

std::vector<std::string> CpuBackend::describe() const {
  return {fmt::format("{}, {} threads, {} vector code", processor_name(), num_threads(), to_string(isa())),
          onednn::available ? "oneDNN " + onednn::version() : "no oneDNN: some convolutions are slower",
          fmt::format("Eigen {}.{}", eigen().major_version, eigen().minor_version)};
}

const EigenRoutines& eigen() {
#ifdef __x86_64__
  if (isa() == Isa::avx512) return eigen_avx512;
  if (isa() == Isa::avx2) return eigen_avx2;
#endif
  return eigen_portable;
}

bool CpuBackend::is_native(DType dtype) const { return onednn::is_native(dtype); }

Reading CpuBackend::read_later(const double* data, std::size_t count) {
  return [values = std::vector(data, data + count)] { return values; };
}

Fault* CpuBackend::fault() {
  thread_local Fault fault;
  return &fault;
}

void CpuBackend::raise_fault() { std::exchange(*fault(), {}).raise(); }

void CpuBackend::decide(const Decision& decision) {
  std::visit([](const auto& rule) { rule(); }, decision);
}

}  // namespace halfstep::kernels::cpu
