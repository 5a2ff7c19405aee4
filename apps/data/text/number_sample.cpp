// The built-in sample: short sentences with the numbers below 10,000 in words, in English and in German. German writes
// them as one word, and turns the last two digits round, so "forty-two" is "zweiundvierzig".
#include <array>

#include "halfstep/apps/data/text/number_sample.h"

namespace halfstep::data {
namespace {

struct Words {
  std::array<std::string, 20> small;
  std::array<std::string, 10> tens;
};

std::string in_english(int n) {
  static const Words words = {
      {"zero", "one",    "two",    "three",    "four",     "five",    "six",     "seven",     "eight",    "nine",
       "ten",  "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"},
      {"", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"}};
  const auto then = [](const char* gap, int rest) { return rest > 0 ? gap + in_english(rest) : ""; };
  if (n >= 1000) return words.small[n / 1000] + " thousand" + then(" ", n % 1000);
  if (n >= 100) return words.small[n / 100] + " hundred" + then(" ", n % 100);
  return n >= 20 ? words.tens[n / 10] + then("-", n % 10) : words.small[n];
}

std::string in_german(int n) {
  static const Words words = {
      {"null", "eins", "zwei",  "drei",     "vier",     "fünf",     "sechs",    "sieben",   "acht",     "neun",
       "zehn", "elf",  "zwölf", "dreizehn", "vierzehn", "fünfzehn", "sechzehn", "siebzehn", "achtzehn", "neunzehn"},
      {"", "", "zwanzig", "dreißig", "vierzig", "fünfzig", "sechzig", "siebzig", "achtzig", "neunzig"}};
  const auto leading = [](int digit) { return digit == 1 ? "ein" : words.small[digit]; };
  const auto then = [](int rest) { return rest > 0 ? in_german(rest) : ""; };
  if (n >= 1000) return leading(n / 1000) + "tausend" + then(n % 1000);
  if (n >= 100) return leading(n / 100) + "hundert" + then(n % 100);
  if (n < 20) return words.small[n];
  return (n % 10 > 0 ? leading(n % 10) + "und" : "") + words.tens[n / 10];
}

}  // namespace

PairSplits number_sample() {
  static const std::array<Pair, 4> frames = {{{"It costs # euros.", "Es kostet # Euro."},
                                              {"We have # books.", "Wir haben # Bücher."},
                                              {"I see # stars.", "Ich sehe # Sterne."},
                                              {"There are # seats.", "Es gibt # Plätze."}}};
  const auto filled = [](std::string frame, const std::string& number) {
    return frame.replace(frame.find('#'), 1, number);
  };
  constexpr int count = 9'998;  // From 2 on, so that the plural is right.
  constexpr int held_out = 200;
  Pairs train{"the sample of numbers"};
  Pairs validation = train;
  for (int i = 0; i < count; ++i) {
    const int n = 2 + (i + 1) * 3'517 % count;  // The factor shares none with the count, so each number comes once.
    const Pair& frame = frames[i % frames.size()];
    (i < held_out ? validation : train)
        .pairs.push_back({filled(frame.source, in_english(n)), filled(frame.target, in_german(n))});
  }
  return {train, validation};
}

}  // namespace halfstep::data
