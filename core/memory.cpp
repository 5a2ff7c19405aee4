// The caching allocator. A training step asks for the same sizes again and again, so freed blocks wait in a list for
// their size, and a step in steady state never calls the device. A GPU runs the work of all threads on one stream,
// which makes a block safe to reuse as soon as the host frees it.
#include "halfstep/core/memory.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdlib>
#include <map>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "halfstep/core/capture.h"
#include "halfstep/core/check.h"
#include "halfstep/core/driver.h"
#include "halfstep/core/storage.h"

namespace halfstep {

/// Free blocks, by size.
using BlockLists = std::unordered_map<std::int64_t, std::vector<void*>>;

struct detail::PoolBlocks {
  Device device;
  BlockLists idle;
  /// Older blocks that were freed during a capture. The graph may read them, so nothing may write them.
  BlockLists parked;
  std::unordered_set<void*> in_use;

  struct Capture {
    /// Storages that are made during it have higher serial numbers.
    std::uint64_t opened_at = 0;
    std::string_view why_unfit = {};
    bool took_address = false;
    bool took_stream = false;
  } latest;
};

namespace {

thread_local detail::PoolBlocks* open_pool = nullptr;

detail::PoolBlocks* open_pool_on(Device device) {
  return open_pool != nullptr && open_pool->device == device ? open_pool : nullptr;
}

class Allocator {
 public:
  explicit Allocator(Device device) : device_(device) {}

  void* allocate(std::int64_t bytes, detail::Use kind) {
    const std::scoped_lock lock(mutex_);
    const std::int64_t size = block_size(bytes);
    detail::PoolBlocks* const pool = open_pool_on(device_);
    void* block = pool != nullptr ? reuse(pool->idle, size) : nullptr;
    if (block == nullptr) block = reuse(cache_, size);
    if (block == nullptr && hoards(size)) release_cache();
    if (block == nullptr) block = reserve(size);
    if (block == nullptr && pool == nullptr) {
      release_cache();
      block = reserve(size);
    }
    if (block == nullptr) {
      throw OutOfMemory(fmt::format(
          "out of memory on {}: {} more are needed, and the limit for tensors is {}. In use are {}. Try a smaller "
          "batch, 16 bits, recomputation, a lean optimizer or LoRA.",
          device_, detail::byte_count(bytes), detail::byte_count(limit()), to_string(use())));
    }
    if (pool != nullptr) pool->in_use.insert(block);
    stats_.live_bytes += bytes;
    stats_.now.*kind += bytes;
    if (stats_.live_bytes > stats_.peak_bytes) note_peak();
    if (++allocations_ % window == 0) earlier_peak_ = std::exchange(recent_peak_, 0);
    recent_peak_ = std::max(recent_peak_, transient_bytes());
    most_gradients_ = std::max(most_gradients_, stats_.now.gradients);
    return block;
  }

  void recount(std::int64_t bytes, detail::Use from, detail::Use to) {
    const std::scoped_lock lock(mutex_);
    stats_.now.*from -= bytes;
    stats_.now.*to += bytes;
    if (stats_.live_bytes == stats_.peak_bytes) note_peak();
  }

  void free(void* block, std::int64_t bytes, detail::Use kind, std::uint64_t serial) {
    const std::scoped_lock lock(mutex_);
    stats_.live_bytes -= bytes;
    stats_.now.*kind -= bytes;
    if (detail::PoolBlocks* const pool = open_pool_on(device_)) {
      const bool is_own = pool->in_use.erase(block) > 0;
      if (!is_own && serial > pool->latest.opened_at) pool->latest.why_unfit = "it has another thread make a tensor";
      return (is_own ? pool->idle : pool->parked)[block_size(bytes)].push_back(block);
    }
    cache_[block_size(bytes)].push_back(block);
    if (!caching_) release_cache();
  }

  void take_back(const BlockLists& lists) {
    const std::scoped_lock lock(mutex_);
    for (const auto& [size, blocks] : lists) cache_[size].insert(cache_[size].end(), blocks.begin(), blocks.end());
  }

  MemoryStats stats() {
    const std::scoped_lock lock(mutex_);
    stats_.now = use();
    return stats_;
  }

  void reset_peak() {
    const std::scoped_lock lock(mutex_);
    note_peak();
  }

  void empty_cache() {
    driver().drop_plans();
    const std::scoped_lock lock(mutex_);
    recent_peak_ = transient_bytes();
    earlier_peak_ = allocations_ = most_gradients_ = 0;
    release_cache();
  }

  void set_limit(std::int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    limit_ = bytes;
    release_cache();
  }

  std::int64_t limit() const { return limit_ > 0 ? limit_.load() : static_cast<std::int64_t>(driver().capacity()); }

 private:
  MemoryUse use() const {
    MemoryUse all = stats_.now;
    all.cache = stats_.reserved_bytes - stats_.live_bytes;
    return all;
  }

  void note_peak() {
    stats_.peak_bytes = stats_.live_bytes;
    stats_.at_peak = use();
  }

  // It is found when needed, since that starts a GPU, which a question about its memory must not.
  detail::Driver& driver() const { return detail::driver(device_); }

  // Eight sizes to an octave: similar requests share blocks, and at most an eighth is wasted.
  std::int64_t block_size(std::int64_t bytes) const {
    if (!caching_) return bytes;
    const auto step = std::max<std::int64_t>(256, std::bit_floor(static_cast<std::uint64_t>(bytes)) / 8);
    return (bytes + step - 1) / step * step;
  }

  std::int64_t transient_bytes() const { return stats_.now.activations + stats_.now.workspaces; }

  // Batches of many shapes leave blocks of every size behind, and the host's memory is not ours alone. A batch
  // that needs far more than those before it has no use for their blocks.
  bool hoards(std::int64_t size) const {
    constexpr std::int64_t slack = 128 << 20;
    const std::int64_t lasting = stats_.now.weights + stats_.now.optimizer_state + most_gradients_;
    const std::int64_t needed = transient_bytes() + size;
    const bool is_outlier = earlier_peak_ > 0 && needed > earlier_peak_ + slack / 2;
    const std::int64_t bound =
        is_outlier ? needed + slack / 2 : std::max({earlier_peak_, recent_peak_, needed}) * 3 / 2 + slack;
    return device_.is_cpu() && stats_.reserved_bytes + size > lasting + bound;
  }

  static void* reuse(BlockLists& lists, std::int64_t size) {
    std::vector<void*>& blocks = lists[size];
    if (blocks.empty()) return nullptr;
    void* block = blocks.back();
    blocks.pop_back();
    return block;
  }

  void* reserve(std::int64_t size) {
    void* block = size <= limit() - stats_.reserved_bytes ? driver().allocate(size) : nullptr;
    if (block != nullptr) stats_.reserved_bytes += size;
    return block;
  }

  void release_cache() {
    for (const auto& [size, blocks] : cache_) {
      for (void* block : blocks) driver().free(block);
      stats_.reserved_bytes -= size * std::ssize(blocks);
    }
    cache_.clear();
    if (caching_) driver().trim();
  }

  Device device_;
  // Memory checkers see the bounds of each tensor only when it is an allocation of its own.
  bool caching_ = std::getenv("HALFSTEP_NO_CACHE") == nullptr;
  std::mutex mutex_;
  BlockLists cache_;
  MemoryStats stats_;
  std::atomic<std::int64_t> limit_ = 0;
  std::int64_t most_gradients_ = 0;
  /// The most transient bytes in this window of allocations and in the one before. A window is many steps long.
  static constexpr std::int64_t window = 1 << 15;
  std::int64_t allocations_ = 0;
  std::int64_t recent_peak_ = 0;
  std::int64_t earlier_peak_ = 0;
};

// Allocators are never destroyed, so a static tensor can be freed at any point of the program's exit.
Allocator& allocator(Device device) {
  static auto* const cpu = new Allocator(Device::cpu());
  if (device.is_cpu()) return *cpu;
  static auto* const gpus = new std::map<int, Allocator>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  return gpus->try_emplace(device.index(), device).first->second;
}

}  // namespace

detail::Storage::Storage(Device device, std::size_t bytes, Use use)
    : device_(device),
      data_(bytes > 0 ? allocator(device).allocate(static_cast<std::int64_t>(bytes), use) : nullptr),
      bytes_(bytes),
      use_(use) {}

void detail::Storage::count_as(Use use) {
  if (bytes_ == 0 || use == use_) return;
  allocator(device_).recount(static_cast<std::int64_t>(bytes_), std::exchange(use_, use), use);
}

std::uint64_t detail::Storage::next_serial() {
  static std::atomic<std::uint64_t> made = 0;
  return made.fetch_add(1, std::memory_order_relaxed);
}

detail::Storage::~Storage() {
  if (bytes_ > 0) allocator(device_).free(data_, static_cast<std::int64_t>(bytes_), use_, serial_);
  if (!release_) return;
  if (PoolBlocks* const pool = open_pool_on(device_)) pool->latest.why_unfit = "it gives back borrowed memory";
  driver(device_).drain();
  release_();
}

detail::GraphPool::GraphPool(Device device) : device_(device), blocks_(std::make_unique<PoolBlocks>()) {
  blocks_->device = device;
}

detail::GraphPool::~GraphPool() {
  allocator(device_).take_back(blocks_->idle);
  allocator(device_).take_back(blocks_->parked);
}

void detail::GraphPool::open() {
  blocks_->latest = {.opened_at = Storage::next_serial()};
  open_pool = blocks_.get();
}

bool detail::GraphPool::close() {
  open_pool = nullptr;
  PoolBlocks::Capture& capture = blocks_->latest;
  if (!std::exchange(blocks_->in_use, {}).empty()) capture.why_unfit = "it keeps a tensor for later";
  if (capture.took_address && !capture.took_stream) {
    capture.why_unfit = "it calls data_ptr and not cuda_stream, which a kernel must ask for at each launch";
  }
  return capture.why_unfit.empty();
}

std::string_view detail::GraphPool::why_unfit() const { return blocks_->latest.why_unfit; }

void detail::note_address_taken(Device device) {
  if (PoolBlocks* const pool = open_pool_on(device)) pool->latest.took_address = true;
}

void detail::note_stream_taken(Device device) {
  if (PoolBlocks* const pool = open_pool_on(device)) pool->latest.took_stream = true;
}

std::string detail::byte_count(std::int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  if (size < 0x1p10) return fmt::format("{} B", bytes);
  if (size < 0x1p20) return fmt::format("{:.1f} KiB", size / 0x1p10);
  return size < 0x1p30 ? fmt::format("{:.1f} MiB", size / 0x1p20) : fmt::format("{:.2f} GiB", size / 0x1p30);
}

std::string to_string(const MemoryUse& use) {
  using detail::byte_count;
  return fmt::format("{}: weights {}, gradients {}, optimizer state {}, activations {}, workspaces {}, cache {}",
                     byte_count(use.total()), byte_count(use.weights), byte_count(use.gradients),
                     byte_count(use.optimizer_state), byte_count(use.activations), byte_count(use.workspaces),
                     byte_count(use.cache));
}

std::int64_t detail::memory_limit(Device device) { return allocator(device).limit(); }

MemoryStats memory_stats(Device device) { return allocator(device).stats(); }
void reset_peak_memory(Device device) { allocator(device).reset_peak(); }
void empty_cache(Device device) { allocator(device).empty_cache(); }

void set_memory_limit(Device device, std::int64_t bytes) {
  require(bytes >= 0, "set_memory_limit: the limit must be 0 or more, got {}", bytes);
  allocator(device).set_limit(bytes);
}

}  // namespace halfstep
