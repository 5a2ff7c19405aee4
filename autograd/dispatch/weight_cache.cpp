#include "halfstep/autograd/dispatch/weight_cache.h"

#include <map>

#include "halfstep/autograd/context.h"
#include "halfstep/autograd/dispatch/raw.h"

namespace halfstep::detail {

/// The copies that are made of one weight's values share it, and so do the nodes that have dropped one.
struct CastSource {
  Tensor weight;
  std::uint64_t version;
};

namespace {

/// A recurrent layer reads its weight at every step in time, and must not cast it each time.
constexpr long most_recasts = 8;

struct Recast final : Dropped {
  explicit Recast(const Tensor& copy) : source(copy.impl().storage->cast_source), view(alias(copy).impl()) {
    view.storage = nullptr;
  }

  Tensor recompute(const char* user) override {
    Tensor weight = Saved{source->weight, source->version}.get(user);
    weight.impl().role = Role::view_of_state;
    TensorImpl again = view;
    again.storage = cached_cast(weight, view.dtype).impl().storage;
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
    if (tensor.impl().role != Role::value) {
      storage->count_as(&MemoryUse::weights);
      storage->cast_source = entry.cast_source.expired()
                                 ? std::make_shared<CastSource>(CastSource{alias(tensor), entry.version})
                                 : entry.cast_source.lock();
      entry.cast_source = storage->cast_source;
    }
  }
  if (context().inference && tensor.impl().is_parameter) entry.held = storage;
  if (context().recording && context().saving_hooks == nullptr) entry.is_trained_with = true;
  return Tensor({.storage = storage, .dtype = dtype, .shape = tensor.shape(), .strides = dense_strides(tensor)});
}

std::optional<Saved> saved_as_its_weight(const Tensor& tensor) {
  const std::shared_ptr<const CastSource>& source = tensor.impl().storage->cast_source;
  if (!source || source.use_count() > most_recasts) return std::nullopt;
  source->weight.impl().storage->mark_saved();
  return Saved{.dropped = std::make_shared<Recast>(tensor)};
}

std::optional<DType> dtype_in_training(const Tensor& parameter) {
  for (const DType dtype : {float16, bfloat16}) {
    if (cache.entries.contains({parameter.data(), dtype}) && entry_for(parameter, dtype).is_trained_with) return dtype;
  }
  return std::nullopt;
}

void offer_cast(const Tensor& parameter, const Tensor& copy) {
  entry_for(parameter, copy.dtype()).copy = copy.impl().storage;
}

std::shared_ptr<void>* packed_weight_slot(const Tensor& weight) {
  if (!context().inference || weight.impl().storage->is_exposed()) return nullptr;
  return &entry_for(weight, weight.dtype()).held;  // No cast has the dtype of its source, so this key is free.
}

void release_weight_copies() { cache = {}; }

}  // namespace halfstep::detail
