// Loading, predicting, training and saving, compiled once for the program, the examples and the tests.
#include "legere/pipeline/engine_training.hpp"

namespace legere {

template class Engine<ClozeTask>;
template class Engine<SpanTask>;

}  // namespace legere
