// A small GPT learns a text byte by byte, and goes on with it. The argument is a file; by default it is a few lines.
#include <halfstep/halfstep.h>

#include <fstream>
#include <iostream>
#include <iterator>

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

int main(int argc, char** argv) {
  std::string text =
      "Half the bits are often enough. Small gradients vanish in them, so we scale the loss. Large activations "
      "overflow in them, so we keep those wide. The weights stay whole, and remember every little step. ";
  if (argc > 1) {
    std::ifstream file(argv[1], std::ios::binary);
    text.assign(std::istreambuf_iterator<char>(file), {});
  }
  if (std::ssize(text) <= window) {
    std::cerr << argv[1] << ": cannot read more than " << window << " bytes from it\n";
    return 1;
  }
  const hs::Tensor ids =
      hs::cast(hs::from_blob(static_cast<void*>(text.data()), {std::ssize(text)}, {.dtype = hs::uint8}), hs::int64);

  Gpt model;
  const auto amp = hs::amp::initialize(model);
  hs::optim::AdamW optimizer(model.parameters(), {.lr = 1e-2, .max_grad_norm = 1});
  const int steps = argc > 1 ? 3000 : 200;
  optimizer.set_schedule(hs::optim::cosine_schedule(steps, 20));
  double loss = 0;
  for (int step = 0; step < steps; ++step) {
    const hs::Tensor at = hs::randint(ids.numel() - window, {16, 1}) + hs::arange(window + 1);
    const hs::Tensor rows = hs::reshape(hs::index_select(ids, 0, hs::flatten(at)), at.shape());
    const auto loss_of = [&] {
      return hs::cross_entropy(hs::flatten(model(hs::slice(rows, 1, 0, -1)), 0, 1), hs::flatten(hs::slice(rows, 1, 1)));
    };
    loss = optimizer.step(amp, loss_of).loss();
  }

  const hs::NoGrad no_grad;
  hs::Tensor written = hs::narrow(ids, 0, 0, 8);
  while (written.numel() < 120) {
    const hs::Tensor logits = model(hs::unsqueeze(hs::slice(written, 0, -window), 0));
    const auto [best, which] = hs::topk(hs::select(hs::select(logits, 0, 0), 0, -1), 5);
    written = hs::cat({written, hs::index_select(which, 0, hs::multinomial(hs::softmax(best / 0.5, 0), 1))});
  }
  for (const int byte : written.to_vector<int>()) {
    std::cout << (byte >= ' ' || byte == '\n' ? static_cast<char>(byte) : ' ');
  }
  std::cout << "\nloss " << loss << '\n';
}
