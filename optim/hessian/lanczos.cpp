#include "halfstep/optim/hessian/lanczos.h"

#include <algorithm>

namespace halfstep::detail {
namespace {

/// A vector is as large as the model, so only a small model's basis is kept.
constexpr std::int64_t most_kept_elements = 1 << 25;

}  // namespace

Lanczos::Lanczos(const Multiplier& multiply, std::function<WeightVector()> start,
                 const std::vector<WeightVector>& known, std::int64_t dimensions)
    : multiply_(multiply), start_(std::move(start)), known_(known), dimensions_(dimensions) {
  restart();
}

void Lanczos::restart() {
  alpha_.clear();
  beta_.clear();
  basis_.clear();
  rest_ = start_();
  for (const WeightVector& unit : known_) project_out(rest_, unit);
}

// In exact arithmetic the product has a part along only the last two vectors. Rounding adds others, which are taken out
// too where the basis is at hand. Where it is not, they only make an eigenvalue that has converged come again.
void Lanczos::step() {
  scale_by(rest_, 1 / norm_of(rest_));
  basis_.push_back(std::exchange(rest_, {}));
  const bool is_whole = std::ssize(basis_) == steps() + 1 && std::ssize(basis_) * dimensions_ <= most_kept_elements;
  if (!is_whole && basis_.size() > 2) basis_.erase(basis_.begin(), basis_.end() - 2);
  rest_ = multiply_(basis_.back());
  alpha_.push_back(project_out(rest_, basis_.back()));
  for (int pass = 0; pass < (is_whole ? 2 : 1); ++pass) {
    for (std::size_t j = basis_.size() - 1 + pass; j-- > 0;) project_out(rest_, basis_[j]);
    for (const WeightVector& unit : known_) project_out(rest_, unit);
  }
  beta_.push_back(norm_of(rest_));
}

bool Lanczos::is_exhausted() const {
  const double size = std::abs(alpha_.back()) + (steps() > 1 ? beta_.end()[-2] : 0);
  return beta_.back() <= 1e-6 * size || steps() + std::ssize(known_) >= dimensions_;
}

WeightVector Lanczos::vector_of(const RitzPair& pair) {
  const bool is_whole = basis_.size() == pair.coordinates.size();
  if (!is_whole) restart();
  WeightVector vector;
  for (std::size_t j = 0; j < pair.coordinates.size(); ++j) {
    if (!is_whole) step();
    add_multiple(vector, pair.coordinates[j], is_whole ? basis_[j] : basis_.back());
  }
  scale_by(vector, 1 / norm_of(vector));
  return vector;
}

}  // namespace halfstep::detail
