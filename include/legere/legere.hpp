// legere: fine-tunes and runs encoder models for reading comprehension. This header is the whole library.
#pragma once

#include "legere/core/standard.hpp"
// Its message must come before the errors that it explains.
#include "legere/augment/augment.hpp"
#include "legere/backend/cuda/cuda.hpp"
#include "legere/data/audit.hpp"
#include "legere/data/comparison.hpp"
#include "legere/data/predictions.hpp"
#include "legere/data/read.hpp"
#include "legere/pipeline/by_name.hpp"
#include "legere/pipeline/ensemble.hpp"
#include "legere/pipeline/pipeline.hpp"
#include "legere/pipeline/prediction_files.hpp"
#include "legere/report/report.hpp"
#include "legere/text/tokenizer.hpp"
#include "legere/train/folds.hpp"
#include "legere/train/mpi.hpp"
