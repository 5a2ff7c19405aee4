// Prints the token ids of each line of a file, for t5.py to compare.
#include <iostream>

#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/apps/data/text/tokenizer.h"

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: ./run exec tests/peer/t5_tokens.cpp SPIECE_MODEL TEXT_FILE\n";
    return 2;
  }
  const auto tokenizer = halfstep::data::Tokenizer::load(argv[1]);
  const std::string text = halfstep::data::read_text(argv[2]);
  for (std::string_view rest = text; !rest.empty();) {
    for (const std::int64_t id : tokenizer.encode(halfstep::data::take_line(rest)).ids) std::cout << id << ' ';
    std::cout << '\n';
  }
}
