// The CPU back end beside its surroundings: limits, other processes, and oneDNN's variables and caches.
#include <unistd.h>

#include <chrono>
#include <fstream>
#include <thread>

#include "halfstep/kernels/cpu/cgroup.h"
#include "halfstep/kernels/cpu/contention.h"
#include "halfstep/kernels/cpu/onednn/onednn.h"
#include "halfstep/tests/apps/workplace.h"

namespace test {
namespace {

namespace cpu = hs::kernels::cpu;

cpu::CgroupLimits limits_in(const std::map<std::string, std::string>& files) {
  const TemporaryFolder root;
  for (const auto& [name, text] : files) write_file(root / name, text);
  return cpu::read_cgroup_limits(root.path());
}

std::int64_t resident_bytes() {
  std::int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

void check_in_own_process(const std::string& tag, const std::map<std::string, std::string>& variables = {}) {
  Workplace place;
  place.program = "halfstep_tests";
  place.variables.insert(variables.begin(), variables.end());
  const Finished finished = place.run(tag);
  INFO(finished.output << finished.errors);
  check_contains(finished.output, {"All tests passed"});
}

}  // namespace

TEST_CASE("the tightest limit of a nested cgroup counts") {
  const cpu::CgroupLimits limits =
      limits_in({{"proc/self/cgroup", "0::/slurm/job_7/step_0\n"},
                 {"proc/self/mountinfo", "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"},
                 {"sys/fs/cgroup/slurm/memory.max", "9000\n"},
                 {"sys/fs/cgroup/slurm/job_7/memory.max", "4000\n"},
                 {"sys/fs/cgroup/slurm/job_7/cpu.max", "150000 100000\n"},
                 {"sys/fs/cgroup/slurm/job_7/step_0/memory.max", "max\n"},
                 {"sys/fs/cgroup/slurm/job_7/step_0/cpu.max", "max 100000\n"},
                 {"sys/fs/cgroup/slurm/job_8/memory.max", "1000\n"}});
  CHECK(limits.bytes == 4000);
  CHECK(limits.cores == 1.5);
  CHECK(limits_in({}).bytes == inf);
}

TEST_CASE("a container's limits are found in version 1 of cgroups") {
  const cpu::CgroupLimits limits =
      limits_in({{"proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/c1\n3:memory:/docker/c1/inner\n0::/\n"},
                 {"proc/self/mountinfo",
                  "31 23 0:27 /docker/c1 /sys/fs/cgroup/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpu,cpuacct\n"
                  "32 23 0:28 /docker/c1 /sys/fs/cgroup/memory ro master:10 - cgroup cgroup rw,memory\n"},
                 {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "200000\n"},
                 {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
                 {"sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"},
                 {"sys/fs/cgroup/memory/inner/memory.limit_in_bytes", "5000\n"}});
  CHECK(limits.bytes == 5000);
  CHECK(limits.cores == 2);
}

TEST_CASE("an FP32 convolution keeps its digits", "[.][keeps-digits]") {
  const Tensor x = hs::randn({2, 16, 12, 12});
  const Tensor w = hs::randn({16, 16, 5, 5});
  const Tensor exact = hs::conv2d(hs::cast(x, hs::float64), hs::cast(w, hs::float64));
  CHECK(relative_error({hs::conv2d(x, w)}, {exact}) < 1e-6);
}

TEST_CASE("oneDNN's default math mode does not reach FP32", "[program]") {
  if (!cpu::onednn::has_matrix_unit(hs::bfloat16)) SKIP("oneDNN lowers FP32 only on a processor with AMX");
  check_in_own_process("[keeps-digits]", {{"ONEDNN_DEFAULT_FPMATH_MODE", "BF16"}});
}

TEST_CASE("plans for many shapes stay within their bound, and empty_cache frees them", "[.][many-shapes]") {
  const auto convolve = [](std::int64_t size) {
    hs::conv2d(hs::ones({1, 16, 3 + size / 50, 3 + size % 50}), hs::ones({16, 16, 2, 2}));
    if (!cpu::onednn::is_native(hs::bfloat16)) return;
    hs::matmul(hs::ones({size + 16, 64}, {hs::bfloat16}), hs::ones({64, 80}, {hs::bfloat16}));
  };
  convolve(0);
  const std::int64_t before = resident_bytes();
  for (std::int64_t size = 1; size < 2000; ++size) convolve(size);
  CHECK(resident_bytes() - before < hs::memory_stats().reserved_bytes + (144 << 20));
  hs::empty_cache();
  CHECK(resident_bytes() - before < 16 << 20);
}

TEST_CASE("oneDNN's plans take bounded memory", "[program]") {
#ifdef __SANITIZE_ADDRESS__
  SKIP("AddressSanitizer keeps freed memory");
#endif
  if (!cpu::onednn::available) SKIP("this build has no oneDNN");
  check_in_own_process("[many-shapes]");
}

TEST_CASE("the CPU's cache of blocks does not grow with the number of sizes") {
  hs::empty_cache();
  const std::int64_t before = hs::memory_stats().reserved_bytes;
  for (std::int64_t mebibytes = 1; mebibytes <= 40; ++mebibytes) hs::zeros({mebibytes << 18});
  CHECK(hs::memory_stats().reserved_bytes - 2 * before <= (2 * 40 + 128) << 20);
}

TEST_CASE("a team of threads gives way to others on its cores") {
  const int threads = hs::num_threads();
  if (threads < 2 || !fs::exists("/proc/thread-self/schedstat")) SKIP("it needs two cores, and Linux's schedstat");
  std::vector<std::jthread> rivals(std::size_t{2} * std::thread::hardware_concurrency());
  for (std::jthread& rival : rivals) {
    rival = std::jthread([](const std::stop_token& stop) {
      while (!stop.stop_requested()) continue;
    });
  }
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  int running = threads;
  while (running == threads && std::chrono::steady_clock::now() < deadline) running = cpu::threads_with_a_core(threads);
  CHECK(running < threads);
}

}  // namespace test
