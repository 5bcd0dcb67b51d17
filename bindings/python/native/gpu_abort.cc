#include "gpu_abort.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "errors.h"
#include "operations.h"

namespace roundel::python {
namespace {

std::atomic<bool> is_gpu_aborted = false;
std::atomic<bool> is_main_thread_unaware = false;

bool is_main_thread() { return syscall(SYS_gettid) == getpid(); }

/// Such an error may have come to the main thread from one of autograd's.
bool is_handling_internal_error() {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_GetExcInfo(&type, &value, &traceback);
  const bool is_internal = is_internal_error(type);
  for (PyObject* each : {type, value, traceback}) Py_XDECREF(each);
  return is_internal;
}

int raise_in_main_thread(void* /*unused*/) {
  // A wait that has called into Python is about to throw the error itself.
  if (!is_main_thread_unaware.exchange(false) || Waiting::is_in_python()) return 0;
  try {
    if (!is_handling_internal_error()) throw_if_gpu_aborted();
    return 0;
  } catch (const std::exception&) {
    raise_current_exception();
    return -1;
  }
}

}  // namespace

void watch_for_gpu_abort(Runtime& runtime) {
  is_gpu_aborted = is_main_thread_unaware = false;
  // Python runs a pending call only on its main thread. If another thread trains, the main one
  // belongs to a host such as Ray, and must not be interrupted.
  runtime.before_gpu_abort([interrupts = is_main_thread()](const Error& /*cause*/) {
    is_gpu_aborted = true;
    is_main_thread_unaware = interrupts;
    if (interrupts && Py_IsInitialized() != 0) Py_AddPendingCall(raise_in_main_thread, nullptr);
  });
}

void acknowledge_gpu_abort() {
  if (is_main_thread()) is_main_thread_unaware = false;
}

void throw_if_gpu_aborted() {
  // The runtime throws the cause, and so knows that the program has been told.
  if (is_gpu_aborted && default_session()) without_gil([](Runtime& r) { r.wait_for_gpu(); });
}

}  // namespace roundel::python
