// Kernels over many tensors at once. All of them are cut into pieces, which one team of threads shares out.
#include <algorithm>
#include <numeric>
#include <vector>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/parallel.h"
#include "halfstep/kernels/cpu/simd/strided_run.h"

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

/// It returns false if it `checks` and finds a value that is not finite.
template <class T>
bool convert_piece(const Conversion& job, const Piece& piece, T factor, bool checks) {
  alignas(64) T buffer[run_length];
  T check = 0;
  for (std::int64_t at = piece.begin; at < piece.end; at += run_length) {
    const std::int64_t count = std::min(run_length, piece.end - at);
    const StridedRun out = StridedRun(job.out.data, job.out.dtype).from(at);
    const T* values = StridedRun(job.in.data, job.in.dtype).from(at).read(count, buffer);
    if (factor != 1) {
      vector_for(0, count, [=, scaled = out.target(buffer)](std::int64_t i) { scaled[i] = values[i] * factor; });
      values = out.target(buffer);
    }
    if (checks) check += vector_fold(count, T(0), formula::Add(), [=](std::int64_t i) { return 0 * values[i]; });
    out.write(count, values);
  }
  return check == 0;
}

template <class T, class Update>
void update_items(const Operands<T>& operands, std::int64_t begin, std::int64_t end, const Update& update) {
  vector_for(begin, end, [=](std::int64_t i) { update(operands, i); });
}

// A lean parameter's moments are decoded into the nearest cache, updated there, and encoded again.

template <class Code>
void decode(float* values, const void* moment, std::int64_t first, std::int64_t count) {
  const MomentBlock* blocks = static_cast<const MomentBlock*>(moment) + first / MomentBlock::size;
  vectorised([=] {
    for (std::int64_t b = 0; b * MomentBlock::size < count; ++b) {
      const Code code(blocks[b].largest);
      HALFSTEP_INDEPENDENT
      for (int i = 0; i < MomentBlock::size; ++i) values[b * MomentBlock::size + i] = code.decode(blocks[b].codes[i]);
    }
  });
}

template <class Code>
void encode(void* moment, const float* values, std::int64_t first, std::int64_t count, std::int64_t update) {
  MomentBlock* blocks = static_cast<MomentBlock*>(moment) + first / MomentBlock::size;
  vectorised([=] {
    for (std::int64_t b = 0; b * MomentBlock::size < count; ++b) {
      const float* own = values + b * MomentBlock::size;
      std::uint32_t largest = 0;  // Magnitudes compare as their bits do, and only integers may be reordered.
      for (int i = 0; i < MomentBlock::size; ++i) {
        largest = std::max(largest, detail::bit_cast<std::uint32_t>(std::fabs(own[i])));
      }
      const Code code(blocks[b].largest = detail::bit_cast<float>(largest));
      const auto start = static_cast<std::uint32_t>(first + b * MomentBlock::size);
      HALFSTEP_INDEPENDENT
      for (int i = 0; i < MomentBlock::size; ++i) blocks[b].codes[i] = code.encode(own[i], start + i, update);
    }
  });
}

template <class Update>
void update_lean(const Parameter& p, const Piece& piece, const Update& update) {
  alignas(64) float buffers[4][run_length];
  float* const first = p.first != nullptr ? buffers[0] : nullptr;
  float* const second = buffers[1];
  const bool has_blocks = p.block_length > 1;
  for (std::int64_t at = piece.begin; at < piece.end; at += run_length) {
    const std::int64_t count = std::min(run_length, piece.end - at);
    const float* gradient = StridedRun(p.gradient, p.gradient_dtype).from(at).read(count, buffers[2]);
    const float* curvature = p.curvature != nullptr && !has_blocks
                                 ? StridedRun(p.curvature, p.curvature_dtype).from(at).read(count, buffers[3])
                                 : nullptr;
    if (first != nullptr) decode<MeanCode>(first, p.first, at, count);
    if (has_blocks) p.spread_squares(second, at, static_cast<int>(count));
    if (p.second != nullptr && !has_blocks) decode<SquareCode>(second, p.second, at, count);
    update_items<float>({static_cast<float*>(p.weight) + at, gradient, first, second, curvature}, 0, count, update);
    if (first != nullptr) encode<MeanCode>(p.first, first, at, count, p.counts[0]);
    if (p.second != nullptr && !has_blocks) encode<SquareCode>(p.second, second, at, count, p.counts[0]);
  }
}

template <class T, class Update>
void update_piece(const Parameter& p, const Piece& piece, const Update& update) {
  if constexpr (std::is_same_v<T, float>) {
    if (p.is_lean) return update_lean(p, piece, update);
  }
  update_items(p.operands<T>(), piece.begin, piece.end, update);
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

void CpuBackend::convert(std::span<const Conversion> tensors, const double* factor, double* overflowed) {
  const double by = factor != nullptr ? *factor : 1;
  std::atomic<bool> is_finite = true;
  for_each_piece(cut(tensors), [&](std::int64_t /*index*/, const Piece& piece) {
    const Conversion& job = tensors[piece.tensor];
    const bool checks = overflowed != nullptr;
    if (by == 1 && !checks && job.in.data == job.out.data) return;
    if (!(job.needs_double() ? convert_piece(job, piece, by, checks)
                             : convert_piece(job, piece, static_cast<float>(by), checks))) {
      is_finite = false;
    }
  });
  if (!is_finite) *overflowed = 1;
}

void CpuBackend::update(const UpdateRule& rule, std::span<const Parameter> parameters, const StepState* step) {
  const auto update_with = [&]<class Rule, class T>(const Rule& chosen, const Parameter& p, const Piece& piece, T) {
    if constexpr (std::is_same_v<Rule, AdaHessian>) {
      if (chosen.is_plain(p)) return update_piece<T>(p, piece, chosen.template bind<T, true>(p, *step));
    }
    update_piece<T>(p, piece, chosen.template bind<T>(p, *step));
  };
  std::vector<Conversion> later;  // A piece of blocks is scattered over the weight.
  for (const Parameter& p : parameters) {
    if (p.copy != nullptr && p.block_length > 1) later.push_back(p.copying());
  }
  for_each_piece(cut(parameters), [&](std::int64_t /*index*/, const Piece& piece) {
    const Parameter& p = parameters[piece.tensor];
    if (step->applied != 0) {
      std::visit(
          [&](const auto& chosen) { p.visit_dtype([&](auto stored) { update_with(chosen, p, piece, stored); }); },
          rule);
    }
    if (p.copy != nullptr && p.block_length == 1) convert_piece(p.copying(), piece, 1.0F, false);
  });
  convert(later, nullptr, nullptr);
  if (step->applied != 0) std::ranges::for_each(parameters, &Parameter::count_update);
}

}  // namespace halfstep::kernels::cpu
