// Memory for the tensors of a training step that Python never sees, kept from one step to the next.
#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "matrix.h"
#include "platform.h"

namespace torchnn {

class Pool {
 public:
  static constexpr int kMostDims = 8;

  struct Block {
    std::unique_ptr<char[]> memory;
    char* data;  // the first cache line that starts in `memory`
    Index bytes;
    bool is_taken, served_this_step;
    Index shape[kMostDims], strides[kMostDims];
  };

  // While one of these lives, the tensors that this thread allocates come from the pool.
  class Step {
   public:
    explicit Step(Pool& pool) : outer_(active_) {
      for (Block& block : pool.blocks_) block.served_this_step = false;
      active_ = &pool;
    }
    ~Step() { active_ = outer_; }

   private:
    Pool* const outer_;
  };

  static Pool* active() { return active_; }

  void clear() { blocks_.clear(); }

  Block& take(Index bytes) {
    for (Block& block : blocks_) {
      if (block.is_taken || block.bytes != bytes) continue;
      block.is_taken = block.served_this_step = true;
      return block;
    }
    // The shapes have changed. Dropping the old ones' blocks bounds the pool by one step's needs.
    blocks_.remove_if([](const Block& block) { return !block.served_this_step; });
    std::unique_ptr<char[]> memory(new char[bytes + 63]);
    char* const data = memory.get() + -reinterpret_cast<std::uintptr_t>(memory.get()) % 64;
    prefer_huge_pages(data, data + bytes);
    return blocks_.emplace_back(Block{std::move(memory), data, bytes, true, true, {}, {}});
  }

 private:
  static inline thread_local Pool* active_ = nullptr;
  std::list<Block> blocks_;
};

// A step's memory: a pool for each part of its batch.
struct StepMemory {
  static constexpr Index kMostParts = 16;

  Pool pools[kMostParts];
  std::mutex in_use;
};

}  // namespace torchnn
