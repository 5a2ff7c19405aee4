#include "halfstep/core/dtype.h"

#include <array>
#include <ostream>

namespace halfstep {

std::string to_string(DType dtype) {
  constexpr std::array names = {"float16", "bfloat16", "float32", "float64", "int64", "uint8", "boolean"};
  return names.at(static_cast<std::size_t>(dtype));
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << to_string(dtype); }

DType detail::promote(DType a, DType b) {
  if (a == b) return a;
  if (is_floating(a) != is_floating(b)) return is_floating(a) ? a : b;
  if (size_of(a) != size_of(b)) return size_of(a) > size_of(b) ? a : b;
  return is_floating(a) ? float32 : uint8;
}

}  // namespace halfstep
