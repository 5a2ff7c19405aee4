#include <ostream>

#include "halfstep/core/check.h"
#include "halfstep/core/tensor.h"

namespace halfstep {
namespace {

constexpr std::int64_t most_printed_whole = 1000;
constexpr std::int64_t edge_items = 3;

std::string format_element(const Tensor& scalar) {
  if (is_floating(scalar.dtype())) return fmt::format("{:.6g}", scalar.item());
  const std::int64_t value = scalar.to_vector<std::int64_t>()[0];
  return scalar.dtype() == boolean ? fmt::format("{}", value != 0) : std::to_string(value);
}

void print_values(std::ostream& out, const Tensor& part, bool shorten, std::size_t indent) {
  if (part.dim() == 0) {
    out << format_element(part);
    return;
  }
  const std::string separator = part.dim() == 1 ? ", " : ",\n" + std::string(indent + 1, ' ');
  const Shape shape(part.shape().begin() + 1, part.shape().end());
  const Shape strides(part.strides().begin() + 1, part.strides().end());
  out << '[';
  for (std::int64_t i = 0; i < part.size(0); ++i) {
    if (i > 0) out << separator;
    if (shorten && i == edge_items && part.size(0) > 2 * edge_items) {
      out << "..." << separator;
      i = part.size(0) - edge_items;
    }
    print_values(out, detail::alias(part, shape, strides, i * part.strides()[0]), shorten, indent + 1);
  }
  out << ']';
}

}  // namespace

std::ostream& operator<<(std::ostream& out, Device device) { return out << to_string(device); }

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  constexpr std::string_view opening = "tensor(";
  out << opening;
  if (!tensor.defined()) return out << "undefined)";
  if (tensor.numel() == 0) {
    out << "[]";
  } else {
    print_values(out, tensor, tensor.numel() > most_printed_whole, opening.size());
  }
  return out << fmt::format(", shape {}, {}, {}{})", tensor.shape(), tensor.dtype(), tensor.device(),
                            tensor.requires_grad() ? ", requires_grad" : "");
}

}  // namespace halfstep
