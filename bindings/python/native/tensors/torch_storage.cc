// A storage has a flag that says whether it may be resized. `Tensor.numpy()` clears it, for the
// same reason as Roundel, but nothing in Python sets it again, and Roundel does not link to
// PyTorch. So `prepare_storage_holds` finds the byte that `numpy()` changes, and a hold writes that
// byte itself.
#include "tensors/torch_storage.h"

#include <algorithm>
#include <cstring>
#include <memory_resource>
#include <optional>
#include <string>
#include <unordered_map>

namespace roundel::python {
namespace {

/// Less than a `c10::StorageImpl` takes in any release, and more than lies before the flag.
constexpr std::size_t kStorageBytesSearched = 80;

struct StorageLayout {
  /// The offset of the pointer to the `c10::StorageImpl`, within the Python object.
  std::size_t pointer_offset;
  /// The offset of the resizable flag, within the `c10::StorageImpl`.
  std::size_t flag_offset;
};

nb::handle untyped_storage;
std::optional<StorageLayout> storage_layout;

/// How many holds each storage has, by its `c10::StorageImpl`.
std::pmr::unordered_map<char*, int>& hold_counts() {
  static auto& counts =
      *new std::pmr::unordered_map<char*, int>(new std::pmr::unsynchronized_pool_resource);
  return counts;
}

char* implementation_of(nb::handle storage, const StorageLayout& layout) {
  char* pointer = nullptr;
  std::memcpy(static_cast<void*>(&pointer),
              reinterpret_cast<const char*>(storage.ptr()) + layout.pointer_offset, sizeof pointer);
  return pointer;
}

std::optional<StorageLayout> find_storage_layout() {
  const nb::module_ package = nb::module_::import_("torch");
  const nb::object tensor =
      package.attr("empty")(1, nb::arg("device") = "cpu", nb::arg("dtype") = package.attr("uint8"));
  const nb::object storage = untyped_storage(tensor);
  char* const implementation = static_cast<char*>(PyLong_AsVoidPtr(storage.attr("_cdata").ptr()));

  StorageLayout layout{sizeof(PyObject), 0};
  const auto object_bytes = nb::cast<std::size_t>(storage.type().attr("__basicsize__"));
  for (; implementation_of(storage, layout) != implementation;) {
    layout.pointer_offset += sizeof(void*);
    if (layout.pointer_offset + sizeof(void*) > object_bytes) return std::nullopt;
  }

  const std::string before(implementation, kStorageBytesSearched);
  tensor.attr("numpy")();
  const std::string after(implementation, kStorageBytesSearched);
  layout.flag_offset = std::ranges::mismatch(before, after).in1 - before.begin();
  std::string expected = before;
  if (layout.flag_offset == before.size() || expected[layout.flag_offset]-- != 1)
    return std::nullopt;
  return expected == after ? std::optional(layout) : std::nullopt;
}

void end_hold(void* context) {
  char* const implementation = static_cast<char*>(context);
  const auto count = hold_counts().find(implementation);
  if (--count->second > 0) return;
  hold_counts().erase(count);
  implementation[storage_layout.value().flag_offset] = 1;
}

}  // namespace

void prepare_storage_holds(nb::handle tensor_type) {
  untyped_storage = nb::getattr(tensor_type, "untyped_storage").release();
  try {
    storage_layout = find_storage_layout();
  } catch (const nb::python_error&) {  // NOLINT(bugprone-empty-catch)
    // PyTorch cannot use this NumPy. Holds then still keep the storage, but cannot stop a resize.
  }
}

bool is_storage_held(nb::handle storage) {
  return hold_counts().contains(static_cast<char*>(PyLong_AsVoidPtr(storage.attr("_cdata").ptr())));
}

MemoryHold hold_torch_storage(nb::handle tensor, bool is_on_cpu) {
  nb::object storage = untyped_storage(tensor);
  if (!is_on_cpu || !storage_layout) return MemoryHold(std::move(storage));
  char* const implementation = implementation_of(storage, *storage_layout);
  char& is_resizable = implementation[storage_layout->flag_offset];
  // A storage that never was resizable must not become so when the hold ends.
  if (is_resizable == 0 && !hold_counts().contains(implementation))
    return MemoryHold(std::move(storage));
  ++hold_counts()[implementation];
  is_resizable = 0;
  return MemoryHold(std::move(storage), end_hold, implementation);
}

}  // namespace roundel::python
