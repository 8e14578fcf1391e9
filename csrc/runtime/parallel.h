// Loops on PyTorch's own threads, so that torch.set_num_threads rules and no second pool exists.
#pragma once

#include "matrix.h"

namespace torchnn {

using LoopBody = void (*)(Index begin, Index end, void* context);

// Set at import. It releases the GIL while the loop runs.
inline void (*run_on_threads)(Index count, Index grain, LoopBody, void* context) = nullptr;

// How many threads a loop that starts here can have: inside another loop, one. Set at import.
inline Index (*thread_count)() = [] { return Index(1); };

inline void run_loop(Index count, Index grain, LoopBody body, void* context) {
  // With a grain of 1, even a single item may take long enough to be worth releasing the GIL for.
  const bool is_small = count <= grain && grain > 1;
  is_small || !run_on_threads ? body(0, count, context)
                              : run_on_threads(count, grain, body, context);
}

// Calls body(begin, end) on parts of [0, count), using at most one thread for each `grain` items.
// The body must not touch Python objects.
template <class Body>
void parallel_for(Index count, Index grain, Body body) {
  const auto call = [](Index begin, Index end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  run_loop(count, grain, call, &body);
}

}  // namespace torchnn
