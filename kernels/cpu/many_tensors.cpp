// Kernels over many tensors at once. All of them are cut into pieces, which one team of threads shares out.
#include <algorithm>
#include <numeric>
#include <vector>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/parallel.h"

namespace halfstep::kernels::cpu {
namespace {

struct Piece {
  std::size_t tensor;
  std::int64_t begin;
  std::int64_t end;
};

template <class Entry>
std::vector<Piece> cut(std::span<const Entry> tensors) {
  std::vector<Piece> pieces;
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    const std::int64_t count = tensors[t].items();
    for (std::int64_t at = 0; at < count; at += thread_grain) {
      pieces.push_back({t, at, std::min(count, at + thread_grain)});
    }
  }
  return pieces;
}

template <class Body>
void for_each_piece(const std::vector<Piece>& pieces, const Body& body) {
  parallel_for(std::ssize(pieces), 4, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) body(i, pieces[i]);
  });
}

}  // namespace

void CpuBackend::sum_squares(std::span<const Flat> tensors, double factor, double* out) {
  const std::vector<Piece> pieces = cut(tensors);
  std::vector<double> sums(pieces.size());
  for_each_piece(pieces, [&](std::int64_t index, const Piece& piece) {
    detail::visit_floating(tensors[piece.tensor].dtype, [&](auto stored) {
      const auto* x = static_cast<const decltype(stored)*>(tensors[piece.tensor].data) + piece.begin;
      sums[index] = vector_fold(piece.end - piece.begin, 0.0, formula::Add(), [=](std::int64_t i) {
        const double value = factor * detail::convert<double>(x[i]);
        return value * value;
      });
    });
  });
  *out = std::accumulate(sums.begin(), sums.end(), 0.0);
}

void CpuBackend::scale(std::span<const Flat> tensors, const double* factor) {
  if (*factor == 1) return;
  for_each_piece(cut(tensors), [&](std::int64_t /*index*/, const Piece& piece) {
    const auto scale_piece = [&]<class T>(T* x) {
      vector_for(piece.begin, piece.end, [x, by = static_cast<T>(*factor)](std::int64_t i) { x[i] *= by; });
    };
    const Flat& tensor = tensors[piece.tensor];
    tensor.dtype == float64 ? scale_piece(static_cast<double*>(tensor.data))
                            : scale_piece(static_cast<float*>(tensor.data));
  });
}

void CpuBackend::update(const UpdateRule& rule, std::span<const Parameter> parameters, const StepState* step) {
  if (step->applied == 0) return;
  std::visit(
      [&](const auto& chosen) {
        for_each_piece(cut(parameters), [&](std::int64_t /*index*/, const Piece& piece) {
          const Parameter& parameter = parameters[piece.tensor];
          detail::visit_floating(parameter.dtype, [&](auto stored) {
            vector_for(piece.begin, piece.end, chosen.template bind<decltype(stored)>(parameter, step->clip_factor));
          });
        });
      },
      rule);
  for (const Parameter& parameter : parameters) parameter.count_update();
}

}  // namespace halfstep::kernels::cpu
