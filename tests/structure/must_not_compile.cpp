// Each line that ends in a quoted sentence must make the compiler say that sentence, and no more; see
// must_not_compile.cmake.
#include "legere/legere.hpp"

using namespace legere;

// clang-format off
using NoEncoder = Pipeline<Span>;                        // "A pipeline needs an encoder"
using NoHead = Pipeline<Bert<>>;                         // "A pipeline needs a head"
using TwoHeads = Pipeline<Bert<>, Span, MaskedLm>;       // "at most one policy on each axis"
using NoPolicy = Pipeline<Bert<>, Span, int>;            // "Each argument of a pipeline must be"
using BinarySpan = Pipeline<Bert<>, Span, Bce>;          // "needs a loss such as CrossEntropy"
using Softmaxed = Pipeline<Bert<>, Discriminator, CrossEntropy>;  // "needs a binary loss such as Bce"
using ClozeWindows = Pipeline<Bert<>, Span, WindowMin>;  // "A span head needs a span long-input policy"
using SpanWindows = Pipeline<Bert<>, MaskedLm, SlidingWindow>;  // "A cloze head needs a cloze long-input policy"

using FusedSpan = Pipeline<Bert<>, Span, UpperAttention>;  // "A span head needs a span long-input policy"
using SharedSpan = Pipeline<Bert<>, Span, SharedPassage>;  // "A span head needs a span long-input policy"
using GlobalCloze = Pipeline<Bert<>, Ranker, GlobalSoftmax>;  // "A cloze head needs a cloze long-input policy"
static_assert(sizeof(Ensemble<Pipeline<Bert<>, Span>, Pipeline<Bert<>, Ranker>>) > 0);  // "must all be for cloze, or all for span"

Bert<Shape{.layers = 2, .hidden = 10, .heads = 3, .feed_forward = 8}> odd;  // "heads must divide the hidden size"
Bert<Shape{.hidden = 8}> partial;                        // "A shape needs positive layers"
Roberta<Small> narrow;                                   // "Only ELECTRA and ALBERT can have an embedding size"
Cpu<Fp8> eighth;                                         // "Only the GPU has fp8"
Cuda<Int8> whole;                                        // "Only the CPU has int8"
Cuda<Fp64> precise;                                      // "The GPU runs in Bf16, Fp32 or Fp8"
auto stranger = Pipeline<Bert<>, Span>::load("x", Truncate{});  // "load takes only values of this pipeline's own"
// clang-format on
