// The public interface of halfstep::train: a training loop for any model and optimizer.
#pragma once

#include "halfstep/apps/train/dataset.h"
#include "halfstep/apps/train/fit.h"
#include "halfstep/apps/train/interrupt.h"
#include "halfstep/apps/train/report/comparison.h"
#include "halfstep/apps/train/run/run_folder.h"
#include "halfstep/apps/train/terminal.h"
#include "halfstep/halfstep.h"
