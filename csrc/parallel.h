// Loops on PyTorch's own threads, so that torch.set_num_threads rules and no second pool exists.
#pragma once

#include <atomic>
#include <exception>
#include <stdexcept>

#include "matrix.h"

namespace torchnn {

// torch_parallel_for of PyTorch's stable C interface. Python finds it and sets it at import.
using ParallelFor = std::int32_t (*)(Index begin, Index end, Index grain,
                                     void (*body)(Index, Index, void*), void* context);
inline ParallelFor torch_parallel_for = nullptr;

// Calls body(begin, end) on parts of [0, count), using at most one thread for each `grain` items.
template <class Body>
void parallel_for(Index count, Index grain, const Body& body) {
  if (count <= grain || !torch_parallel_for) return body(0, count);

  // The C interface would reduce an exception to a status code, so it is carried around it.
  struct Task {
    const Body& body;
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  } task{body};
  const auto run = [](Index begin, Index end, void* context) {
    Task& task = *static_cast<Task*>(context);
    try {
      task.body(begin, end);
    } catch (...) {
      if (!task.failed.exchange(true)) task.error = std::current_exception();
    }
  };
  const std::int32_t status = torch_parallel_for(0, count, grain, run, &task);
  if (task.error) std::rethrow_exception(task.error);
  if (status != 0) throw std::runtime_error("torch_parallel_for failed");
}

}  // namespace torchnn
