// A thread takes a few tiles all the way from input to output, so that their matrices stay in the cache.
#include "halfstep/kernels/cpu/conv/winograd.h"

#include <algorithm>

#include "halfstep/kernels/cpu/conv/winograd_matrices.h"
#include "halfstep/kernels/cpu/conv/winograd_tiles.h"
#include "halfstep/kernels/cpu/matmul/micro_kernel.h"

namespace halfstep::kernels::cpu {
namespace winograd {
namespace {

/// The most tiles that a thread takes at once, for images and for a weight gradient.
constexpr std::int64_t group_size = 24;
constexpr std::int64_t gradient_group_size = 48;
/// Pairs of channel and filter whose transforms are held at once: 4.5 MiB with the smallest tiles.
constexpr std::int64_t most_pairs = 1 << 15;

/// sums (+)= a b, or a' b, where the rows of all three matrices are `lanes` apart.
struct BlockProduct {
  float* sums;
  const float* a;
  const float* b;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  bool add;
  /// What the next product will read, to be brought nearer meanwhile.
  const float* ahead;

  template <bool TransposesA>
  void run() const {
    with_isa([*this](auto set) { run_from<set, TransposesA, 6>(0, ahead); });
  }

  /// As many strips of `Rows` as fit, and shorter ones for the rest.
  template <Isa Set, bool TransposesA, int Rows>
  void run_from(std::int64_t top, const float* next) const {
    using Kernel = MicroKernel<float, Set, Rows, Set == Isa::avx512 ? 4 : 2>;
    constexpr std::int64_t row_stride = TransposesA ? 1 : lanes;
    for (; top + Rows <= rows; top += Rows) {
      for (std::int64_t c = 0; c < columns; c += Kernel::columns) {
        Kernel::template multiply<row_stride, lanes / row_stride, lanes>(a + top * row_stride, b + c, depth,
                                                                         sums + top * lanes + c, lanes, add, next);
        next = next + 16 * depth < ahead + lanes * depth ? next + 16 * depth : ahead;
      }
    }
    if constexpr (Rows > 1) run_from<Set, TransposesA, Rows == 6 ? 4 : Rows / 2>(top, next);
  }
};

std::int64_t count_tiles(const Convolution& p, std::int64_t side) {
  return p.batch * ceil_div(p.height.input, side) * ceil_div(p.width.input, side);
}

/// A row for each channel of the side that is read, and a lane for each of `part` of the side that is written.
template <int Side>
void transform_filters(const Spectrum<Side>& spectrum, const Convolution& p, const StridedRun& w, Range part) {
  const bool backwards = p.result == Convolution::Result::x;
  const Range rows{0, backwards ? p.filters : p.channels};
  share_out(ceil_div(rows.count, 32), [&](std::int64_t index) {
    const Range own = rows.piece(index, 32);
    // The input gradient is a forward convolution of y's gradient, with the filters turned round.
    if (backwards) return spectrum.template fill<g<Side>>({w, 3, 3, p.channels, 0, true}, own, part, own.first);
    const Workspace<float> by_channel(own.count * 9 * part.count);
    for (std::int64_t tap = 0; tap < 9; ++tap) {
      for (std::int64_t k = 0; k < part.count; ++k) {
        float buffer[lanes];
        const float* values = w.from(((part.first + k) * 9 + tap) * p.channels + own.first).read(own.count, buffer);
        float* column = by_channel.data() + tap * part.count + k;
        for (std::int64_t c = 0; c < own.count; ++c) column[c * 9 * part.count] = values[c];
      }
    }
    spectrum.template fill<g<Side>>({StridedRun(by_channel.data(), float32), 3, 3, part.count}, {0, own.count},
                                    {0, part.count}, own.first);
  });
}

/// Some channels of the output or of the input gradient. `filters` is room for their transforms.
template <int Side>
void convolve_part(const Convolution& p, const Tiled<Side>& from, const StridedRun& w, const Tiled<Side>& to,
                   Range part, const Spectrum<Side>& filters) {
  const Range all_tiles{0, count_tiles(p, Side)};
  const Range read{0, from.channels};
  const std::int64_t per_thread = ceil_div(all_tiles.count, num_threads());
  const std::int64_t size = ceil_div(per_thread, ceil_div(per_thread, group_size));
  transform_filters(filters, p, w, part);
  parallel_for(all_tiles.count, size, [&](std::int64_t begin, std::int64_t end) {
    const Spectrum<Side> inputs(size, read.count);
    const Spectrum<Side> outputs(size, lanes);
    for (std::int64_t group = 0; group * size < end - begin; ++group) {
      const Range tiles = Range{begin, end - begin}.piece(group, size);
      inputs.template fill<b_transposed<Side>>(from, tiles, read);
      for (std::int64_t k = 0; k * lanes < part.count; ++k) {
        const Range written = part.piece(k, lanes);
        for (std::int64_t i = 0; i < Spectrum<Side>::products; ++i) {
          for (std::int64_t c = 0; c * lanes < read.count; ++c) {
            const float* block = filters.matrix(k, i) + c * lanes * lanes;
            const std::int64_t depth = read.piece(c, lanes).count;
            const float* next = (c + 1) * lanes < read.count ? block + lanes * lanes
                                                             : filters.matrix(k, (i + 1) % Spectrum<Side>::products);
            BlockProduct{
                outputs.matrix(0, i), inputs.matrix(c, i), block, tiles.count, written.count, depth, c > 0, next}
                .run<false>();
          }
        }
        outputs.template write<a_transposed<Side>>(to, tiles, written, p.accumulate);
      }
    }
  });
}

template <int Side>
void convolve_images(const Convolution& p, const Tiled<Side>& from, const StridedRun& w, const Tiled<Side>& to) {
  const std::int64_t part_size = std::min(ceil_div(most_pairs, from.channels * lanes) * lanes, to.channels);
  const std::int64_t parts = ceil_div(to.channels, part_size);
  // Where the parts go round, each thread has its own, so that no transform travels between the cores' caches.
  const bool shares_parts = to.channels % (part_size * num_threads()) == 0;
  parallel_for(parts, shares_parts ? 1 : parts, [&](std::int64_t begin, std::int64_t end) {
    const Spectrum<Side> filters(from.channels, part_size);
    for (std::int64_t index = begin; index < end; ++index) {
      convolve_part(p, from, w, to, Range{0, to.channels}.piece(index, part_size), filters);
    }
  });
}

/// What `tiles` add to the gradient of one block of filters and channels.
template <int Side>
void find_filter_block(const Tiled<Side>& xs, const Tiled<Side>& ys, Range tiles, Range filters, Range channels,
                       const Tiled<Side>& ws) {
  const Spectrum<Side> inputs(gradient_group_size, lanes);
  const Spectrum<Side> outputs(gradient_group_size, lanes);
  const Spectrum<Side> sums(lanes, lanes);
  for (std::int64_t group = 0; group * gradient_group_size < tiles.count; ++group) {
    const Range own = tiles.piece(group, gradient_group_size);
    inputs.template fill<b_transposed<Side>>(xs, own, channels);
    outputs.template fill<a<Side>>(ys, own, filters);
    for (std::int64_t i = 0; i < Spectrum<Side>::products; ++i) {
      BlockProduct{sums.matrix(0, i),   outputs.matrix(0, i),
                   inputs.matrix(0, i), filters.count,
                   channels.count,      own.count,
                   group > 0,           inputs.matrix(0, (i + 1) % Spectrum<Side>::products)}
          .run<true>();
    }
  }
  sums.template write<g_transposed<Side>>(ws, filters, channels, false);
}

/// A layer with few blocks also splits its tiles, by its shape alone, so the sums do not depend on the threads.
template <int Side>
void find_filter_gradient(const Convolution& p, const Tiled<Side>& xs, const Tiled<Side>& ys, const StridedRun& w) {
  const Range tiles{0, count_tiles(p, Side)};
  const std::int64_t across = ceil_div(p.channels, lanes);
  const std::int64_t blocks = across * ceil_div(p.filters, lanes);
  const std::int64_t share = std::max(ceil_div(tiles.count, ceil_div(32, blocks)), 4 * gradient_group_size);
  const std::int64_t shares = ceil_div(tiles.count, share);
  const Workspace<float> partial(shares > 1 ? shares * p.w_size() : 0);
  share_out(shares * blocks, [&](std::int64_t job) {
    const StridedRun target = shares > 1 ? StridedRun(partial.data() + job / blocks * p.w_size(), float32) : w;
    find_filter_block(xs, ys, tiles.piece(job / blocks, share), Range{0, p.filters}.piece(job % blocks / across, lanes),
                      Range{0, p.channels}.piece(job % across, lanes), {target, 3, 3, p.channels});
  });
  if (shares == 1) return;
  parallel_for(p.w_size(), run_length, [&](std::int64_t begin, std::int64_t end) {
    float* total = partial.data();
    for (const float* more = total + p.w_size(); more < total + shares * p.w_size(); more += p.w_size()) {
      vector_for(begin, end, [=](std::int64_t i) { total[i] += more[i]; });
    }
    w.from(begin).write<float>(end - begin, total + begin);
  });
}

template <int Side>
void convolve(const Convolution& p, void* x, void* w, void* y) {
  const bool backwards = p.result == Convolution::Result::x;
  const Tiled<Side> xs{StridedRun(x, p.dtype), p.height.input, p.width.input, p.channels, backwards ? 0 : 1};
  const Tiled<Side> ys{StridedRun(y, p.dtype), p.height.input, p.width.input, p.filters, backwards ? 1 : 0};
  if (p.result == Convolution::Result::w) return find_filter_gradient(p, xs, ys, StridedRun(w, p.dtype));
  convolve_images(p, backwards ? ys : xs, StridedRun(w, p.dtype), backwards ? xs : ys);
}

}  // namespace
}  // namespace winograd

bool suits_winograd(const Convolution& p) {
  const auto is_plain = [](const Axis& axis) { return axis == Axis{.input = axis.input, .kernel = 3, .padding = 1}; };
  const std::int64_t tiles = winograd::count_tiles(p, 4);
  // It takes enough tiles to pay for transforming the filters, and tiles that are mostly full.
  return p.dtype != float64 && is_plain(p.height) && is_plain(p.width) && p.groups == 1 &&
         std::min(p.channels, p.filters) >= 32 && tiles >= 64 && 8 * tiles <= p.batch * p.height.input * p.width.input;
}

void convolve_winograd(const Convolution& p, void* x, void* w, void* y) {
  // Transforming the filters costs about as much as 32 more tiles.
  const auto cost = [&](std::int64_t side) { return (side + 2) * (side + 2) * (winograd::count_tiles(p, side) + 32); };
  if (p.dtype != bfloat16 || cost(4) <= std::min(cost(7), cost(8))) return winograd::convolve<4>(p, x, w, y);
  cost(7) <= cost(8) ? winograd::convolve<7>(p, x, w, y) : winograd::convolve<8>(p, x, w, y);
}

}  // namespace halfstep::kernels::cpu
