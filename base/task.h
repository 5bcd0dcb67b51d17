// Coroutines that let an algorithm be written as sequential code without blocking a thread.
//
// A `Task` starts when it is awaited. A `Strand` owns a chain of tasks, the innermost of which
// waits for a condition. `Strand::advance` tests that condition and resumes the task if it holds.
// So one thread can serve many strands, and destroying a strand aborts its wait.
#pragma once

#include <coroutine>
#include <exception>
#include <list>
#include <optional>
#include <utility>

namespace roundel {

struct TaskFrame;

/// Where a strand is suspended: its innermost task, and the condition that the task waits for.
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
  // Resumes with a plain call. Symmetric transfer would grow the stack in builds without tail
  // calls.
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

/// Waits for a condition. Whatever makes it true must also wake the thread that runs the strand.
template <class Condition>
Until<Condition> until(Condition condition) {
  return {std::move(condition), false};
}

/// Waits for a condition that changes without a wake-up, so the thread must keep polling it.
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

  /// Runs to the next wait if the current one is over, and returns whether it ran. Rethrows what
  /// the tasks throw.
  bool advance() {
    if (suspension_.test != nullptr && !suspension_.test(suspension_.condition)) return false;
    for (TaskFrame* frame = suspension_.frame; frame != nullptr; frame = frame->parent) {
      frame->self.resume();
      if (!frame->self.done()) return true;
    }
    root_.await_resume();
    return true;
  }

  /// Advances as far as possible, and returns whether the root task has finished.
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

/// Runs tasks concurrently until all have finished. They may wait with `until`, but not with
/// `poll_until`.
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
