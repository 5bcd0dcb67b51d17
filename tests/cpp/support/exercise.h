// Runs any collective on generated inputs, from which each rank can compute its expected result.
#pragma once

#include "support/arrays.h"

namespace roundel::test {

enum class Placement : std::uint8_t {
  allocated,  ///< The runtime provides the output.
  given,
  in_place,  ///< Or `given`, for a collective whose output has another shape than its input.
  strided,   ///< Input and output have gaps, and different orders in memory.
};

inline constexpr std::array kAllPlacements{Placement::allocated, Placement::given,
                                           Placement::in_place, Placement::strided};

/// The collectives that move data and involve all members of a process set.
inline constexpr std::array kDataCollectives{
    Collective::allreduce,     Collective::allgather, Collective::broadcast, Collective::alltoall,
    Collective::reducescatter, Collective::reduce,    Collective::gather,    Collective::scatter};

/// Describes one collective to test. It must be equal on all ranks, except that `placement` may
/// differ unless it is `in_place`.
struct Exercise {
  Collective collective = Collective::allreduce;
  std::vector<DType> dtypes{DType::float32};
  /// In collectives with uneven sizes, each rank has 0, 1 or 2 times this many rows.
  std::int64_t rows = 7;
  std::int64_t columns = 3;
  ReduceOp op = ReduceOp::sum;
  int root = 0;
  Placement placement = Placement::allocated;
  std::string name{};
  int process_set = kWorld;
  std::vector<int> members{};  ///< Empty for all ranks.
  std::vector<int> joined{};
  int salt = 0;
};

/// One rank's request for an exercise, and its expected result.
class Attempt {
 public:
  Attempt(const Runtime& runtime, Exercise exercise);

  const Request& request() const { return request_; }
  /// Waits, and throws unless the outputs are right and the inputs are intact.
  void check(const Handle& handle) const;

 private:
  struct Answer {
    bool exists = true;
    std::int64_t rows = 0;
    Values values;
    std::vector<std::int64_t> splits;
  };

  int size() const { return static_cast<int>(exercise_.members.size()); }
  bool has_joined(int member) const;
  std::int64_t rows_sent(int from, int to) const;
  std::int64_t rows_of(int member) const;
  /// Rows of a member's input.
  Values slice(int member, std::size_t operand, std::int64_t first, std::int64_t rows) const;
  Values reduced(std::size_t operand, std::int64_t first, std::int64_t rows) const;
  Answer answer(std::size_t operand) const;

  Exercise exercise_;
  int self_;
  int root_;
  std::vector<Answer> answers_;
  Request request_;
};

/// Runs it as a blocking call, and checks it.
void perform(Runtime& runtime, const Exercise& exercise);
/// Performs each of `kDataCollectives`, with a root and a placement that change from one to the
/// next.
void perform_every_collective(Runtime& runtime, std::int64_t alltoall_columns = 601);
/// Submits them all in this order, and then checks them.
void perform_together(Runtime& runtime, const std::vector<Exercise>& exercises);

}  // namespace roundel::test
