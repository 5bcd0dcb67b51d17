// Coroutines that let an algorithm read as straight-line code, yet never block a thread.
//
// A Task starts when it is awaited. A Strand owns a chain of tasks whose innermost one waits for a
// condition. Whoever advances the strand tests that condition, so one thread serves many strands,
// and any wait is aborted by destroying its strand.
#pragma once

#include <coroutine>
#include <exception>
#include <list>
#include <optional>
#include <utility>

namespace roundel {

struct TaskFrame;

/// Where a strand stands: the innermost task, and what it waits for.
struct Suspension {
  TaskFrame* frame = nullptr;
  bool (*test)(void*) = nullptr;
  void* condition = nullptr;
  bool polled = false;
};

struct TaskFrame {
  std::coroutine_handle<> self;
  TaskFrame* parent = nullptr;
  Suspension* suspension = nullptr;
  std::exception_ptr error;

  // NOLINTBEGIN(readability-convert-member-functions-to-static): the compiler calls them.
  std::suspend_always initial_suspend() noexcept { return {}; }
  std::suspend_always final_suspend() noexcept { return {}; }
  // NOLINTEND(readability-convert-member-functions-to-static)
  void unhandled_exception() { error = std::current_exception(); }
};

template <class T>
struct TaskResult : TaskFrame {
  std::optional<T> value;
  void return_value(T result) { value = std::move(result); }
  T take() { return std::move(value).value(); }
};

template <>
struct TaskResult<void> : TaskFrame {
  void return_void() {}
  void take() {}
};

template <class T = void>
class [[nodiscard]] Task {
 public:
  struct promise_type : TaskResult<T> {
    Task get_return_object() {
      this->self = std::coroutine_handle<promise_type>::from_promise(*this);
      return Task(this);
    }
  };

  Task(Task&& other) noexcept : frame_(std::exchange(other.frame_, nullptr)) {}
  Task& operator=(Task&&) = delete;
  ~Task() {
    if (frame_ != nullptr) frame_->self.destroy();
  }

  bool await_ready() const noexcept { return false; }
  // A plain call: symmetric transfer would grow the stack in builds that make no tail calls.
  template <class Promise>
  bool await_suspend(std::coroutine_handle<Promise> caller) {
    frame_->parent = &caller.promise();
    frame_->suspension = caller.promise().suspension;
    frame_->self.resume();
    return !frame_->self.done();
  }
  T await_resume() {
    if (frame_->error) std::rethrow_exception(frame_->error);
    return frame_->take();
  }

 private:
  friend class Strand;
  explicit Task(promise_type* frame) : frame_(frame) {}

  promise_type* frame_;
};

template <class Condition>
struct [[nodiscard]] Until {
  Condition condition;
  bool polled;

  bool await_ready() { return condition(); }
  template <class Promise>
  void await_suspend(std::coroutine_handle<Promise> caller) {
    const auto test = [](void* self) -> bool { return (*static_cast<Condition*>(self))(); };
    *caller.promise().suspension = {&caller.promise(), test, &condition, polled};
  }
  void await_resume() const noexcept {}
};

/// Waits for a condition whose change comes with a wake-up.
template <class Condition>
Until<Condition> until(Condition condition) {
  return {std::move(condition), false};
}

/// Waits for a condition that changes silently, so that sleeps must stay short.
template <class Condition>
Until<Condition> poll_until(Condition condition) {
  return {std::move(condition), true};
}

class Strand {
 public:
  explicit Strand(Task<> root) : root_(std::move(root)), suspension_{.frame = root_.frame_} {
    root_.frame_->suspension = &suspension_;
  }
  Strand(const Strand&) = delete;
  Strand& operator=(const Strand&) = delete;

  /// Runs to the next wait if it can, and says whether it did. Rethrows what the tasks throw.
  bool advance() {
    if (suspension_.test != nullptr && !suspension_.test(suspension_.condition)) return false;
    for (TaskFrame* frame = suspension_.frame; frame != nullptr; frame = frame->parent) {
      frame->self.resume();
      if (!frame->self.done()) return true;
    }
    root_.await_resume();
    return true;
  }

  /// Gets as far as it can, and says whether that is the end.
  bool finish() {
    while (!done() && advance()) {
    }
    return done();
  }

  bool done() const { return root_.frame_->self.done(); }
  bool polled() const { return suspension_.polled; }

 private:
  Task<> root_;
  Suspension suspension_;
};

/// Runs tasks side by side until all have ended. They must wait only `until`, and never poll.
template <class... Tasks>
Task<> together(Tasks... tasks) {
  std::list<Strand> strands;
  (strands.emplace_back(std::move(tasks)), ...);
  while (!strands.empty()) {
    co_await until([&strands] {
      bool moved = false;
      for (Strand& strand : strands) moved |= strand.advance();
      return moved;
    });
    strands.remove_if([](const Strand& strand) { return strand.done(); });
  }
}

}  // namespace roundel
