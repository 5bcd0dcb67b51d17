#include "support/exercise.h"

#include <fmt/core.h>

#include <cmath>

#include "base/dtype.h"
#include "support/expect.h"

namespace roundel::test {
namespace {

int position_in(const std::vector<int>& ranks, int rank) {
  return static_cast<int>(std::find(ranks.begin(), ranks.end(), rank) - ranks.begin());
}

bool is_scattered(Collective collective) {
  return collective == Collective::alltoall || collective == Collective::scatter;
}

bool is_gathered(Collective collective) {
  return collective == Collective::allgather || collective == Collective::gather;
}

}  // namespace

Attempt::Attempt(const Runtime& runtime, Exercise exercise) : exercise_(std::move(exercise)) {
  if (exercise_.members.empty()) {
    for (int rank = 0; rank < runtime.size(); ++rank) exercise_.members.push_back(rank);
  }
  self_ = position_in(exercise_.members, runtime.rank());
  root_ = position_in(exercise_.members, exercise_.root);
  request_.collective = exercise_.collective;
  request_.name = exercise_.name;
  request_.op = exercise_.op;
  request_.root = exercise_.root;
  request_.process_set = exercise_.process_set;
  for (int to = 0; is_scattered(exercise_.collective) && to < size(); ++to) {
    request_.splits.push_back(rows_sent(self_, to));
  }

  const auto arrays = std::make_shared<std::vector<Array>>();
  request_.keep_alive = arrays;
  const std::int64_t rows = rows_of(self_);
  const std::int64_t columns = exercise_.columns;
  const bool is_strided = exercise_.placement == Placement::strided;
  const bool keeps_shape = exercise_.collective != Collective::reducescatter &&
                           exercise_.collective != Collective::scatter &&
                           !is_gathered(exercise_.collective);
  for (std::size_t index = 0; index < exercise_.dtypes.size(); ++index) {
    const DType dtype = exercise_.dtypes[index];
    const Answer& expected = answers_.emplace_back(answer(index));
    arrays->push_back(Array(dtype, {rows, columns}, slice(self_, index, 0, rows),
                            is_strided ? Dims{2, 2 * rows} : Dims{}));
    Operand& operand = request_.operands.emplace_back(Operand{arrays->back().tensor()});
    if (exercise_.placement == Placement::allocated || !expected.exists) continue;
    if (exercise_.placement != Placement::in_place || !keeps_shape) {
      arrays->push_back(
          Array(dtype, {expected.rows, columns}, {}, is_strided ? Dims{-columns - 1, 1} : Dims{}));
    }
    operand.output = arrays->back().tensor();
  }
}

bool Attempt::has_joined(int member) const {
  return position_in(exercise_.joined, exercise_.members[member]) < std::ssize(exercise_.joined);
}

std::int64_t Attempt::rows_sent(int from, int to) const {
  if (exercise_.collective == Collective::scatter && from != root_) return 0;
  // In place, two ranks must swap equally many.
  const int weight = exercise_.placement == Placement::in_place ? 1 : 2;
  return exercise_.rows * (((weight * from) + to + exercise_.salt + 1) % 3);
}

std::int64_t Attempt::rows_of(int member) const {
  if (has_joined(member)) return 0;
  if (is_gathered(exercise_.collective)) {
    return exercise_.rows * ((member + exercise_.salt + 1) % 3);
  }
  if (!is_scattered(exercise_.collective)) return exercise_.rows;
  std::int64_t rows = 0;
  for (int to = 0; to < size(); ++to) rows += rows_sent(member, to);
  return rows;
}

// The values are so small that sums and products over five ranks are exact in every type.
Values Attempt::slice(int member, std::size_t operand, std::int64_t first,
                      std::int64_t rows) const {
  const DType dtype = exercise_.dtypes[operand];
  const std::int64_t row = exercise_.columns * scalars_per_element(dtype);
  const std::int64_t shift = (7L * member) + exercise_.salt + static_cast<std::int64_t>(operand);
  Values values(rows * row);
  std::int64_t index = first * row;
  for (double& value : values) {
    std::int64_t number = ((5 * index) + (index / 23) + shift) % 23;
    if (exercise_.op == ReduceOp::product) number = 1 + (number % 2);
    value = static_cast<double>(dtype == DType::boolean ? number % 2 : number);
    ++index;
  }
  return values;
}

Values Attempt::reduced(std::size_t operand, std::int64_t first, std::int64_t rows) const {
  Values total;
  for (int member = 0; member < size(); ++member) {
    if (has_joined(member)) continue;
    const Values next = slice(member, operand, first, rows);
    for (std::size_t i = 0; i < total.size(); ++i) {
      switch (exercise_.op) {
        case ReduceOp::min: total[i] = std::min(total[i], next[i]); break;
        case ReduceOp::max: total[i] = std::max(total[i], next[i]); break;
        case ReduceOp::product: total[i] *= next[i]; break;
        default: total[i] += next[i];
      }
    }
    if (total.empty()) total = next;
  }
  const DType dtype = exercise_.dtypes[operand];
  for (double& value : total) {
    if (exercise_.op == ReduceOp::average) value /= size();
    if (is_integer(dtype)) value = std::trunc(value);
    if (dtype == DType::boolean) value = std::min(value, 1.0);
  }
  return total;
}

Attempt::Answer Attempt::answer(std::size_t operand) const {
  const Collective collective = exercise_.collective;
  Answer answer;
  if ((collective == Collective::reduce || collective == Collective::gather) && self_ != root_) {
    answer.exists = false;
  } else if (collective == Collective::broadcast) {
    answer.rows = exercise_.rows;
    answer.values = slice(root_, operand, 0, answer.rows);
  } else if (collective == Collective::reducescatter) {
    std::int64_t first = 0;
    for (std::int64_t row = 0; row < exercise_.rows; ++row) {
      first += row % size() < self_ ? 1 : 0;
      answer.rows += row % size() == self_ ? 1 : 0;
    }
    answer.values = reduced(operand, first, answer.rows);
  } else if (is_scattered(collective) || is_gathered(collective)) {
    for (int from = 0; from < size(); ++from) {
      std::int64_t first = 0;
      for (int to = 0; is_scattered(collective) && to < self_; ++to) first += rows_sent(from, to);
      const std::int64_t rows = is_scattered(collective) ? rows_sent(from, self_) : rows_of(from);
      const Values part = slice(from, operand, first, rows);
      answer.values.insert(answer.values.end(), part.begin(), part.end());
      answer.splits.push_back(rows);
      answer.rows += rows;
    }
  } else {
    answer.rows = exercise_.rows;
    answer.values = reduced(operand, 0, answer.rows);
  }
  return answer;
}

void Attempt::check(const Handle& handle) const {
  handle.wait();
  for (std::size_t index = 0; index < answers_.size(); ++index) {
    const Answer& expected = answers_[index];
    const Tensor* output = handle.output(index);
    EXPECT((output != nullptr) == expected.exists);
    const Tensor& input = request_.operands[index].input;
    if (output == nullptr || output->data != input.data) {
      EXPECT(values_of(input) == slice(self_, index, 0, rows_of(self_)));
    }
    if (output == nullptr) continue;
    EXPECT(output->dtype == input.dtype);
    EXPECT(output->shape == Dims{expected.rows, exercise_.columns});
    const auto splits = handle.received_splits(index);
    EXPECT(std::vector(splits.begin(), splits.end()) == expected.splits);

    const double precision = size_of(input.dtype) == 2 ? 0x1p-8 : 0x1p-22;
    const double tolerance = exercise_.op == ReduceOp::average ? precision : 0;
    const Values actual = values_of(*output);
    for (std::size_t i = 0; i < actual.size(); ++i) {
      if (std::fabs(actual[i] - expected.values[i]) <= tolerance * expected.values[i]) continue;
      throw std::logic_error(
          fmt::format("{} '{}' ({}) of {} x {} {}, placement {}: scalar {} is {}, not {}",
                      name_of(exercise_.collective), exercise_.name, name_of(exercise_.op),
                      exercise_.rows, exercise_.columns, name_of(input.dtype),
                      static_cast<int>(exercise_.placement), i, actual[i], expected.values[i]));
    }
  }
}

void perform(Runtime& runtime, const Exercise& exercise) {
  const Attempt attempt(runtime, exercise);
  attempt.check(runtime.run(attempt.request()));
}

void perform_every_collective(Runtime& runtime, std::int64_t alltoall_columns) {
  for (int salt = runtime.size(); const Collective collective : kDataCollectives) {
    ++salt;
    perform(runtime, {.collective = collective,
                      .dtypes = {DType::float64, DType::float64},
                      .rows = 3,
                      .columns = collective == Collective::alltoall ? alltoall_columns : 601,
                      .root = salt % runtime.size(),
                      .placement = kAllPlacements[salt % kAllPlacements.size()],
                      .salt = salt});
  }
}

void perform_together(Runtime& runtime, const std::vector<Exercise>& exercises) {
  std::vector<Attempt> attempts;
  std::vector<Handle> handles;
  for (const Exercise& exercise : exercises) {
    handles.push_back(runtime.submit(attempts.emplace_back(runtime, exercise).request()));
  }
  for (std::size_t i = 0; i < attempts.size(); ++i) attempts[i].check(handles[i]);
}

}  // namespace roundel::test
