// The public interface of halfstep::data: the program's readers, tokenizer and downloads.
#pragma once

#include "halfstep/apps/data/hub/hub.h"
#include "halfstep/apps/data/images/image_set.h"
#include "halfstep/apps/data/text/bleu.h"
#include "halfstep/apps/data/text/pairs.h"
#include "halfstep/apps/data/text/rouge.h"
#include "halfstep/apps/data/text/token_rows.h"
#include "halfstep/apps/data/weights/weights.h"
