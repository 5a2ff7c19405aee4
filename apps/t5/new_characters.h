#pragma once

#include "halfstep/apps/t5/translator.h"

namespace halfstep::app {

/// Gives the tokenizer a piece, and the model a row, for each character of `pairs` that they lack.
/// It returns whether there were any.
bool add_missing_characters(Translator& translator, const TokenPairs& tokens);

}  // namespace halfstep::app
