#pragma once

#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "halfstep/core/device.h"
#include "halfstep/core/dtype.h"
#include "halfstep/core/error.h"
#include "halfstep/core/shape.h"
#include "halfstep/core/storage.h"

namespace halfstep {

namespace detail {

/// A tensor's place on the tape: which output of which node it is. Only autograd knows what a node holds.
struct Edge {
  std::shared_ptr<Node> node = {};
  std::size_t output = 0;
};

/// State outlives a step and is updated in place: a parameter, a buffer, a gradient or an optimizer's tensor.
enum class Role : std::uint8_t { value, state, view_of_state };

/// Element (i, j, ...) lies at `offset + i * strides[0] + j * strides[1] + ...` in the storage.
struct TensorImpl {
  std::shared_ptr<Storage> storage;
  DType dtype = float32;
  Shape shape;
  Shape strides;
  std::int64_t offset = 0;
  Edge edge = {};
  /// It has been a leaf of the tape, though it may be frozen now.
  bool is_parameter = false;
  Role role = Role::value;
  /// Its owner's handle was pointed at another tensor, which was surely meant as a write.
  bool was_rebound = false;
};

}  // namespace detail

/// A handle to an n-dimensional array. Copies share data and gradient; `clone` makes new data.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(detail::TensorImpl impl) : impl_(std::make_shared<detail::TensorImpl>(std::move(impl))) {}
  Tensor(const Tensor& other) : impl_(other.impl_) {}
  Tensor(Tensor&&) noexcept = default;

  /// Points this handle at another tensor. It writes no data, so `select(x, 0, 0) = v` does not compile: call `assign`.
  Tensor& operator=(Tensor other) & noexcept {
    if (is_owners_ && impl_ && !other.is_owners_ && !is(other)) impl_->was_rebound = true;
    is_owners_ = other.is_owners_ || (is_owners_ && is(other));
    impl_ = std::move(other.impl_);
    return *this;
  }

  bool defined() const { return impl_ != nullptr; }
  const Shape& shape() const { return impl().shape; }
  const Shape& strides() const { return impl().strides; }
  DType dtype() const { return impl().dtype; }
  Device device() const { return impl().storage->device(); }
  std::int64_t dim() const { return static_cast<std::int64_t>(shape().size()); }
  std::int64_t numel() const { return shape().numel(); }
  /// A negative `dim` counts from the end.
  std::int64_t size(std::int64_t dim) const;

  /// The only element. Like `to_vector`, it waits for the device.
  double item() const;

  /// The elements in row-major order, converted to any arithmetic type.
  template <class T = float>
  std::vector<T> to_vector() const {
    using Widest = std::conditional_t<std::is_floating_point_v<T> || std::is_same_v<T, bool>, double, std::int64_t>;
    using Read = std::conditional_t<std::is_same_v<T, float>, float, Widest>;
    std::vector<Read> values(static_cast<std::size_t>(numel()));
    copy_to_host(values.data(), detail::dtype_of<Read>());
    if constexpr (std::is_same_v<T, Read>) {
      return values;
    } else {
      return std::vector<T>(values.begin(), values.end());
    }
  }

  bool requires_grad() const { return impl().edge.node != nullptr; }
  /// Makes this a leaf of the tape, or a constant again.
  const Tensor& set_requires_grad(bool on = true) const;
  /// What backward passes have accumulated for a leaf, or an undefined tensor. It is FP32 for a 16-bit leaf,
  /// and may be BF16 under a lean optimizer.
  Tensor grad() const;
  /// Replaces it with a copy of these values, which are true-valued.
  void set_grad(const Tensor& gradient) const;
  void zero_grad() const;

  /// Whether both handles name one tensor.
  bool is(const Tensor& other) const { return impl_ == other.impl_; }

  // For the library's own use.
  detail::TensorImpl& impl() const {
    if (!impl_) fail_undefined();
    return *impl_;
  }
  void* data() const;
  void copy_to_host(void* host, DType dtype) const;
  /// Whether no other handle or view can see the data, so that it may be overwritten.
  bool is_sole_owner() const;
  /// The handle that a module or an optimizer keeps to its state. Moves pass that on, and copies do not.
  Tensor owners_handle() const;

 private:
  [[noreturn]] static void fail_undefined();

  std::shared_ptr<detail::TensorImpl> impl_;
  bool is_owners_ = false;
};

using StateDict = std::map<std::string, Tensor>;

/// What is not given is float32 on the CPU, int64 for integer data, or the same as the model of a `_like` form.
struct TensorOptions {
  std::optional<DType> dtype = {};
  std::optional<Device> device = {};
  bool requires_grad = false;
};

/// Copies `values`, which are in row-major order.
Tensor tensor(const std::vector<double>& values, const Shape& shape, const TensorOptions& options = {});
Tensor tensor(std::initializer_list<double> values, const Shape& shape, const TensorOptions& options = {});
Tensor tensor(std::span<const float> values, const Shape& shape, const TensorOptions& options = {});
Tensor tensor(std::span<const std::int64_t> values, const Shape& shape, const TensorOptions& options = {});

/// Views row-major memory that the caller owns and keeps alive. The caller may write to it between ops, since the tape
/// saves copies of it.
Tensor from_blob(void* data, const Shape& shape, const TensorOptions& options = {});

template <class T>
Tensor from_blob(T* data, const Shape& shape, TensorOptions options = {}) {
  if (!options.dtype) options.dtype = detail::dtype_of<T>();
  return from_blob(static_cast<void*>(data), shape, options);
}

/// Prints the values, with the middle of long dimensions left out, then the shape, dtype and device.
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

namespace detail {

/// An uninitialised tensor. `strides` must be dense; they are row-major when not given.
Tensor empty(const Shape& shape, DType dtype, Device device, const std::optional<Shape>& strides = {});

/// The same data, off the tape and with no role.
Tensor alias(const Tensor& tensor);
/// Another view of the same storage, off the tape.
Tensor alias(const Tensor& tensor, const Shape& shape, const Shape& strides, std::int64_t extra_offset = 0);

/// For the owner of a parameter, a buffer or other state. It returns the tensor.
Tensor mark_as_state(Tensor tensor);

/// For `memory_stats`. It returns the tensor, which may be undefined.
Tensor counted_as(Use use, Tensor tensor);

/// `dim` as an index into `shape`, where a negative one counts from the end.
std::size_t wrap_dim(const char* op, std::int64_t dim, const Shape& shape);

}  // namespace detail
}  // namespace halfstep
