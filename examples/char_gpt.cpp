// A small GPT learns a text byte by byte, and goes on with it. The argument is a file. A stopped run resumes from
// runs/gpt.
#include <halfstep/apps/train/train.h>

#include <fstream>
#include <iostream>
#include <sstream>

namespace hs = halfstep;

constexpr std::int64_t bytes = 256;
constexpr std::int64_t window = 32;
constexpr std::int64_t width = 48;

struct Block : hs::nn::Layer<Block> {
  hs::nn::LayerNorm norm{width};
  hs::nn::MultiheadAttention attention{width, 4, {.is_causal = true}};
  hs::nn::Sequential mlp;

  Block() {
    mlp.emplace<hs::nn::LayerNorm>(width);
    mlp.emplace<hs::nn::Linear>(width, 4 * width);
    mlp.append([](const hs::Tensor& x) { return hs::gelu(x, {.approximate = true}); });
    mlp.emplace<hs::nn::Linear>(4 * width, width);
    add("norm", norm);
    add("attention", attention);
    add("mlp", mlp);
  }

  // x: (B, T, width). The residual stream stays FP32, since a sum takes its wider input's dtype.
  hs::Tensor forward(const hs::Tensor& x) const {
    const hs::Tensor mixed = x + attention(norm(x));
    return mixed + mlp(mixed);
  }
};

struct Gpt : hs::nn::Layer<Gpt> {
  hs::nn::Embedding tokens{bytes, width}, places{window, width};
  hs::nn::ModuleList<Block> blocks;
  hs::nn::LayerNorm norm{width};
  hs::nn::Linear head{tokens.weight};  // Tied to the embedding.

  Gpt() {
    for (int i = 0; i < 2; ++i) blocks.emplace();
    for (const hs::Tensor& table : {tokens.weight, places.weight}) hs::nn::init::normal(table, 0, 0.05);
    add("tokens", tokens);
    add("places", places);
    add("blocks", blocks);
    add("norm", norm);
    add("head", head);
  }

  // ids: (B, T). It returns logits: (B, T, bytes).
  hs::Tensor forward(const hs::Tensor& ids) const {
    hs::Tensor x = tokens(ids) + places(hs::arange(ids.size(1)));
    for (const Block& block : blocks) x = block(x);
    return head(norm(x));
  }
};

int main(int argc, char** argv) try {
  std::string text =
      "Half the bits are often enough. Small gradients vanish in them, so we scale the loss. Large activations "
      "overflow in them, so we keep those wide. The weights stay whole, and remember every little step. ";
  if (argc > 1) text = (std::ostringstream() << std::ifstream(argv[1], std::ios::binary).rdbuf()).str();
  if (std::ssize(text) <= window) throw hs::Error("the file is missing, or no longer than a window");
  const hs::Tensor ids =
      hs::cast(hs::from_blob(static_cast<void*>(text.data()), {std::ssize(text)}, {hs::uint8}), hs::int64);
  const auto windows = [&](const hs::train::Examples& starts, std::int64_t /*epoch*/) -> hs::train::Batch {
    const hs::Tensor at = hs::tensor(starts, {std::ssize(starts), 1}) + hs::arange(window + 1);
    return {hs::reshape(hs::index_select(ids, 0, hs::flatten(at)), at.shape())};
  };

  Gpt model;
  hs::optim::AdamW optimizer(model.parameters(), {.lr = 1e-2, .max_grad_norm = 1});
  const int steps = argc > 1 ? 3000 : 200;
  optimizer.set_schedule(hs::optim::cosine_schedule(steps, 20));
  const auto loss_of = [&](const hs::train::Batch& rows) {
    return hs::cross_entropy(hs::transpose(model(hs::slice(rows[0], 1, 0, -1)), 1, 2), hs::slice(rows[0], 1, 1));
  };
  hs::train::Dataset data{ids.numel() - window, windows};
  data.fingerprint = std::to_string(std::hash<std::string>()(text));
  const auto run = hs::train::fit(model, optimizer, loss_of, data,
                                  {.out = "runs/gpt", .resume = true, .batch = 16, .steps = steps, .verbose = true});

  const hs::NoGrad no_grad;
  hs::Tensor written = hs::narrow(ids, 0, 0, 8);
  while (written.numel() < 120) {
    const hs::Tensor logits = model(hs::unsqueeze(hs::slice(written, 0, -window), 0));
    const auto [best, which] = hs::topk(hs::select(hs::select(logits, 0, 0), 0, -1), 5);
    written = hs::cat({written, hs::index_select(which, 0, hs::multinomial(hs::softmax(best / 0.5, 0), 1))});
  }
  const auto sample = written.to_vector<std::uint8_t>();
  std::cout << hs::train::printable({sample.begin(), sample.end()}) << "\nloss " << run.loss << '\n';
} catch (const hs::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
