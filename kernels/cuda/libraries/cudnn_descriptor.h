// cuDNN's graph API has one kind of object: a descriptor, whose attributes are set and which is then finalised.
#pragma once

#include <cudnn_graph.h>

#include <cstdint>
#include <memory>
#include <type_traits>
#include <vector>

#include "halfstep/core/check.h"

namespace halfstep::kernels::cuda {

inline void check(cudnnStatus_t status, const char* doing) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char detail[1024] = {};
  cudnnGetLastErrorString(detail, sizeof detail);
  fail("cuDNN failed {}: {} {}", doing, cudnnGetErrorString(status), +detail);
}

template <class T>
constexpr cudnnBackendAttributeType_t attribute_type() {
  if (std::is_same_v<T, std::int64_t>) return CUDNN_TYPE_INT64;
  if (std::is_same_v<T, float>) return CUDNN_TYPE_FLOAT;
  if (std::is_same_v<T, double>) return CUDNN_TYPE_DOUBLE;
  if (std::is_same_v<T, void*>) return CUDNN_TYPE_VOID_PTR;
  if (std::is_same_v<T, cudnnHandle_t>) return CUDNN_TYPE_HANDLE;
  if (std::is_same_v<T, cudnnDataType_t>) return CUDNN_TYPE_DATA_TYPE;
  if (std::is_same_v<T, cudnnConvolutionMode_t>) return CUDNN_TYPE_CONVOLUTION_MODE;
  if (std::is_same_v<T, cudnnBackendHeurMode_t>) return CUDNN_TYPE_HEUR_MODE;
  if (std::is_same_v<T, cudnnBackendNumericalNote_t>) return CUDNN_TYPE_NUMERICAL_NOTE;
  throw Error("cuDNN has no attribute of this type");
}

/// A shared handle. It keeps alive the descriptors that it was given as attributes.
class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;

  explicit Descriptor(cudnnBackendDescriptorType_t kind) {
    check(cudnnBackendCreateDescriptor(kind, &state_->raw), "to make a descriptor");
  }

  cudnnBackendDescriptor_t raw() const { return state_->raw; }

  template <class T>
  const Descriptor& set_list(Name name, const std::vector<T>& values) const {
    return write(name, attribute_type<T>(), std::ssize(values), static_cast<const void*>(values.data()));
  }

  template <class T>
  const Descriptor& set(Name name, const T& value) const {
    return write(name, attribute_type<T>(), 1, static_cast<const void*>(&value));
  }

  const Descriptor& set(Name name, const Descriptor& other) const {
    state_->parts.push_back(other.state_);
    return write(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, static_cast<const void*>(&other.state_->raw));
  }

  bool try_finalise() const { return cudnnBackendFinalize(raw()) == CUDNN_STATUS_SUCCESS; }

  Descriptor finalised() const {
    check(cudnnBackendFinalize(raw()), "to accept a convolution");
    return *this;
  }

  template <class T>
  std::vector<T> get_list(Name name, std::int64_t most) const {
    std::vector<T> values(most);
    values.resize(read(name, attribute_type<T>(), most, values.data()));
    return values;
  }

  /// cuDNN fills descriptors that the caller makes.
  std::vector<Descriptor> get_descriptors(Name name, cudnnBackendDescriptorType_t kind, std::int64_t most) const {
    std::vector<Descriptor> made;
    std::vector<cudnnBackendDescriptor_t> raws;
    while (std::ssize(made) < most) raws.push_back(made.emplace_back(kind).raw());
    if (most > 0) {
      made.erase(made.begin() + read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, static_cast<void*>(raws.data())),
                 made.end());
    }
    for (const Descriptor& part : made) part.state_->parts.push_back(state_);
    return made;
  }

  std::int64_t count_descriptors(Name name) const {
    std::int64_t count = 0;
    check(cudnnBackendGetAttribute(raw(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, &count, nullptr),
          "to give an attribute");
    return count;
  }

 private:
  struct State {
    ~State() {
      if (raw != nullptr) cudnnBackendDestroyDescriptor(raw);
    }

    cudnnBackendDescriptor_t raw = nullptr;
    std::vector<std::shared_ptr<State>> parts;
  };

  const Descriptor& write(Name name, cudnnBackendAttributeType_t type, std::int64_t count, const void* values) const {
    check(cudnnBackendSetAttribute(raw(), name, type, count, values), "to take an attribute");
    return *this;
  }

  std::int64_t read(Name name, cudnnBackendAttributeType_t type, std::int64_t most, void* values) const {
    std::int64_t count = 0;
    check(cudnnBackendGetAttribute(raw(), name, type, most, &count, values), "to give an attribute");
    return std::min(count, most);
  }

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace halfstep::kernels::cuda
