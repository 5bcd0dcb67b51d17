// What the benchmark needs from the library that it times, and from the memory that it uses.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "options.h"

namespace roundel::bench {

/// One collective call, as in nccl-tests. In place, the smaller buffer is a part of the larger.
struct Call {
  std::byte* input;
  std::byte* output;
  std::int64_t input_count;
  std::int64_t output_count;
  bool in_place;
};

/// Host memory. A subclass provides GPU memory instead.
class Memory {
 public:
  virtual ~Memory() = default;

  virtual int device() const { return kCpu; }
  virtual void* stream() const { return nullptr; }
  virtual std::shared_ptr<std::byte> allocate(std::size_t bytes) {
    return {static_cast<std::byte*>(::operator new(bytes, kPage)),
            [](std::byte* memory) { ::operator delete(memory, kPage); }};
  }
  virtual void copy(void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }
  virtual void synchronize() {}

 private:
  static constexpr std::align_val_t kPage{4096};
};

/// The collective library that is timed: Roundel, or a baseline.
class Library {
 public:
  virtual ~Library() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual Memory& memory() = 0;
  virtual void run(const Call& call) = 0;
  /// Where `run` leaves its result.
  virtual const std::byte* result(const Call& call) const { return call.output; }
  /// Sums over all ranks, so it is also a barrier.
  virtual double sum(double value) = 0;
};

/// Measures every size and prints the results. Returns the exit status.
int run_benchmark(const Options& options, Library& library);

}  // namespace roundel::bench
