// File descriptors, forks, threads and other properties of this process.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <string>
#include <utility>

namespace roundel {

// The wheels are built for glibc 2.28, which has no wrappers for these two system calls.
#if !__GLIBC_PREREQ(2, 30)
inline pid_t gettid() { return static_cast<pid_t>(syscall(SYS_gettid)); }
inline int tgkill(pid_t process, pid_t thread, int signal) {
  return static_cast<int>(syscall(SYS_tgkill, process, thread, signal));
}
#endif

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    if (fd_ >= 0) close(fd_);
  }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_;
};

/// A counter that increases in the child of every fork. Unlike getpid, it needs no system call.
int fork_generation();

/// The kernel's id of the calling thread. Only the first call costs a system call.
inline int this_thread_id() {
  static thread_local const int id = gettid();
  return id;
}

std::string this_hostname();

/// 128 random bits, in hexadecimal.
std::string random_token();

/// Makes this process sleep for a second if it exits with a nonzero status. Call it after a peer is
/// lost, so that the launcher sees that peer's exit status before the exits that it caused.
void let_peer_exit_first();

/// Names the calling thread and blocks asynchronous signals in it, so that the program's own
/// threads receive them.
void become_helper_thread(const char* name);

}  // namespace roundel
