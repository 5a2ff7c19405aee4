#pragma once

#include <string>

namespace halfstep::app {

/// Quoted, if need be, so that a shell takes it for one plain word.
std::string shell_word(const std::string& word);

}  // namespace halfstep::app
