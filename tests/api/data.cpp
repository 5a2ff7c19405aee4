// As library.cpp, for halfstep::data.
#include <halfstep/apps/data/data.h>

namespace api {

namespace data = halfstep::data;

template <class... Values>
void use(const Values&... /*values*/) {}

void images(const std::vector<std::int64_t>& indices) {
  const data::Image image = data::resize(data::read_image("a.jpg", 9), 9, data::Filter::bicubic);
  const data::ImageSplits splits = data::open_images(data::sample_name);
  const data::ImageSource& source = splits.train;
  use(image.height, image.width, image.pixels, splits.validation, source.name, source.labels, source.classes,
      source.numbered, source.has_glyphs, source.read(0, 9), data::natural_side(source));
  const data::ImageSet set(source, data::Framing{.side = 9, .crop = 1, .filter = data::Filter::bilinear},
                           data::ImageSetOptions{.cache_bytes = 0, .progress = [](std::int64_t) {}});
  const data::Normalisation normalisation = set.measure(set.readable());
  use(set.problems(), set.digest(indices), normalisation.mean, normalisation.std,
      set.batch(indices, normalisation, data::Augmentation{.shift = 1, .flip = true, .seed = 0, .epoch = 0}));
}

void texts(const std::vector<std::int64_t>& rows) {
  const data::PairOptions options{.source_column = "en", .target_column = "de", .encoding = "UTF-8", .delimiter = ','};
  const data::PairSplits splits = data::open_pairs(data::pairs_sample_name, options);
  const data::Pairs read = data::read_pairs("pairs.csv", options);
  const data::Pair& pair = read.pairs[0];
  use(splits.train, splits.validation, read.name, read.notes, data::digest_of(read.pairs),
      data::bleu({pair.source}, {pair.target}));

  const data::DownloadProgress progress = [](const std::string&, std::int64_t, std::int64_t) {};
  data::HubModel model("google-t5/t5-small", progress);
  use(data::is_model_id("a/b"), model.fetch(data::Tokenizer::file_name));
  const data::Tokenizer tokenizer = data::Tokenizer::load(model.folder() / data::Tokenizer::file_name);
  data::Tokenizer::train({"text"}, 9).save("out");
  const data::Encoded encoded = tokenizer.encode("text");
  const data::TokenRows tokens(tokenizer, 1, [&](std::int64_t) { return tokenizer.decode(encoded.ids); }, 9);
  data::TokenLosses losses;
  losses += tokens.losses();
  use(tokenizer.size(), encoded.unknown, tokens.size(), tokens.length(0), tokens.batch(rows, 0, true), losses.truncated,
      losses.with_unknown, losses.unknown);
}

}  // namespace api
