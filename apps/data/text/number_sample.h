#pragma once

#include "halfstep/apps/data/text/pairs.h"

namespace halfstep::data {

PairSplits number_sample();

}  // namespace halfstep::data
