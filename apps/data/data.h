// The public interface of halfstep::data: the program's readers, tokenizer and downloads.
#pragma once

#include "halfstep/apps/data/bleu.h"
#include "halfstep/apps/data/hub.h"
#include "halfstep/apps/data/image_set.h"
#include "halfstep/apps/data/pairs.h"
#include "halfstep/apps/data/token_rows.h"
