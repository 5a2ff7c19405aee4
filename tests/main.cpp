#define CATCH_CONFIG_RUNNER
#include <iostream>

#include "halfstep/tests/support.h"

int main(int argc, char** argv) {
  Catch::Session session;
  if (const int status = session.applyCommandLine(argc, argv); status != 0) return status;
  try {
    for (const hs::Device device : test::devices()) std::cerr << "Testing on " << device << '\n';
  } catch (const hs::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return session.run() == 0 ? 0 : 1;
}
