#include "halfstep/autograd/dispatch/weight_cache.h"

#include <map>

#include "halfstep/autograd/context.h"
#include "halfstep/autograd/dispatch/raw.h"

namespace halfstep::detail {

/// The copies that are made of one weight's values share it, and so do the nodes that have dropped one.
struct CastSource {
  /// Several, if the copy joins them.
  std::vector<Saved> weights;
};

namespace {

/// A recurrent layer reads its weight at every step in time, and must not cast it each time.
constexpr long most_recasts = 8;

struct Recast final : Dropped {
  explicit Recast(const Tensor& copy) : source(copy.impl().storage->cast_source), view(alias(copy).impl()) {
    view.storage = nullptr;
  }

  Tensor recompute(const char* user) override {
    std::vector<Tensor> weights;
    for (const Saved& saved : source->weights) weights.emplace_back(saved.get(user)).impl().role = Role::view_of_state;
    const Tensor copy = weights.size() == 1 ? cached_cast(weights[0], view.dtype) : cached_join(weights, view.dtype);
    TensorImpl again = view;
    again.storage = copy.impl().storage;
    again.offset += copy.impl().offset;
    return Tensor(std::move(again));
  }
  void drop_again() override {}

  std::shared_ptr<const CastSource> source;
  TensorImpl view;
};

struct Entry {
  std::weak_ptr<Storage> source;
  std::uint64_t version = 0;
  Shape shape;
  Shape strides;
  std::weak_ptr<Storage> copy = {};
  std::int64_t offset = 0;
  std::weak_ptr<const CastSource> cast_source = {};
  std::shared_ptr<void> held = {};
  bool is_trained_with = false;
};

struct Cache {
  std::map<std::pair<const void*, DType>, Entry> entries;
  std::size_t size_after_sweep = 0;
};

thread_local Cache cache;

/// The entry for `weight` as `dtype`, emptied if it was made for other values.
Entry& entry_for(const Tensor& weight, DType dtype) {
  if (cache.entries.size() > 2 * cache.size_after_sweep + 16) {
    std::erase_if(cache.entries, [](const auto& keyed) { return keyed.second.source.expired(); });
    cache.size_after_sweep = cache.entries.size();
  }
  const std::shared_ptr<Storage>& storage = weight.impl().storage;
  Entry& entry = cache.entries[{weight.data(), dtype}];
  if (entry.source.lock() != storage || entry.version != storage->version() || entry.shape != weight.shape() ||
      entry.strides != weight.strides()) {
    entry = {storage, storage->version(), weight.shape(), weight.strides()};
  }
  return entry;
}

}  // namespace

Tensor cached_cast(const Tensor& tensor, DType dtype) {
  if (tensor.impl().storage->is_exposed() || tensor.numel() == 0) return copy_of(tensor, dtype);
  Entry& entry = entry_for(tensor, dtype);
  std::shared_ptr<Storage> storage = entry.copy.lock();
  if (!storage) {
    entry.copy = storage = copy_of(tensor, dtype).impl().storage;
    entry.offset = 0;
    if (tensor.impl().role != Role::value) {
      storage->count_as(&MemoryUse::weights);
      storage->cast_source = entry.cast_source.expired()
                                 ? std::make_shared<CastSource>(CastSource{{{alias(tensor), entry.version}}})
                                 : entry.cast_source.lock();
      entry.cast_source = storage->cast_source;
    }
  }
  if (context().inference && tensor.impl().is_parameter) entry.held = storage;
  if (context().recording && context().saving_hooks == nullptr) entry.is_trained_with = true;
  return Tensor({storage, dtype, tensor.shape(), dense_strides(tensor), entry.offset});
}

Tensor cached_join(std::span<const Tensor> weights, DType dtype) {
  const std::int64_t columns = weights[0].size(1);
  const Entry first = entry_for(weights[0], dtype);
  const std::shared_ptr<Storage> kept = first.copy.lock();
  bool are_adjacent = kept != nullptr;
  std::int64_t count = 0;
  for (const Tensor& weight : weights) {
    Entry& entry = entry_for(weight, dtype);
    are_adjacent = are_adjacent && entry.copy.lock() == kept && entry.offset == first.offset + count;
    if (context().recording && context().saving_hooks == nullptr) entry.is_trained_with = true;
    count += weight.numel();
  }
  if (are_adjacent) return Tensor({kept, dtype, {count / columns, columns}, {columns, 1}, first.offset});

  Tensor joint = counted_as(&MemoryUse::weights, empty({count / columns, columns}, dtype, weights[0].device()));
  const auto source = std::make_shared<CastSource>();
  std::vector<kernels::Conversion> copies;
  count = 0;
  for (const Tensor& weight : weights) {
    source->weights.push_back({alias(weight), weight.impl().storage->version()});
    copies.push_back({flat_of(alias(joint, {weight.numel()}, {1}, count)), rows_of(weight)});
    count += weight.numel();
  }
  backend_of(joint).convert(copies, nullptr, nullptr);
  joint.impl().storage->cast_source = source;
  return joint;
}

std::optional<Saved> saved_as_its_weight(const Tensor& tensor) {
  const std::shared_ptr<const CastSource>& source = tensor.impl().storage->cast_source;
  if (!source || source.use_count() > most_recasts) return std::nullopt;
  for (const Saved& weight : source->weights) weight.data.impl().storage->mark_saved();
  return Saved{.dropped = std::make_shared<Recast>(tensor)};
}

std::optional<DType> dtype_in_training(const Tensor& parameter) {
  for (const DType dtype : {float16, bfloat16}) {
    if (cache.entries.contains({parameter.data(), dtype}) && entry_for(parameter, dtype).is_trained_with) return dtype;
  }
  return std::nullopt;
}

void offer_cast(const Tensor& parameter, const Tensor& copy) {
  Entry& entry = entry_for(parameter, copy.dtype());
  entry.copy = copy.impl().storage;
  entry.offset = copy.impl().offset;
}

std::shared_ptr<void>* packed_weight_slot(const Tensor& weight) {
  if (!context().inference || weight.impl().storage->is_exposed()) return nullptr;
  return &entry_for(weight, weight.dtype()).held;  // No cast has the dtype of its source, so this key is free.
}

void release_weight_copies() { cache = {}; }

}  // namespace halfstep::detail
