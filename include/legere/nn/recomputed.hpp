// A layer whose activations are computed again in the backward pass, where the pass keeps only blocks' inputs
// (Chen et al. 2016). The gradients are the same, bit for bit. The layer must leave its input as it is, and
// give no more rows than it takes.
#pragma once

#include "legere/nn/pass.hpp"

namespace legere::nn {

template <Layer L>
struct Recomputed {
  struct Cache {
    typename L::Cache inner;
    Rows x;
    std::uint64_t site = 0;
  };

  L layer;

  Rows forward(Pass& pass, Rows x, Cache& cache) const {
    if (!pass.recomputes()) return layer.forward(pass, x, cache.inner);
    cache.x = x;
    cache.site = pass.site();
    const Tensor room = pass.like(x.values);
    const Arena::Scope activations(pass.arena());
    const Rows y = layer.forward(pass, x, cache.inner);
    const Tensor kept = room.row_range(0, y.values.rows);
    pass.device().copy(y.values, kept);
    return {kept, y.layout};
  }

  Tensor backward(Pass& pass, Tensor d_y, const Cache& cache) const {
    if (!pass.recomputes()) return layer.backward(pass, d_y, cache.inner);
    const Tensor d_x = d_y.rows == cache.x.values.rows ? d_y : pass.like(cache.x.values);
    const Arena::Scope activations(pass.arena());
    typename L::Cache again;
    pass.go_to_site(cache.site);
    layer.forward(pass, cache.x, again);
    const Tensor found = layer.backward(pass, d_y, again);
    if (found.data != d_x.data) pass.device().copy(found, d_x);
    return d_x;
  }
};

}  // namespace legere::nn
