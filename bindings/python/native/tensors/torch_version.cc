// PyTorch's `increment_version` costs about as much as the rest of a small tensor's submission. So
// `prepare_version_counters` finds where a tensor keeps its counter, and Roundel increments that
// itself. If it is not found, PyTorch's function serves.
#include "tensors/torch_version.h"

#include <atomic>
#include <cstdint>
#include <optional>

#include "tensors/torch_impl.h"

namespace roundel::python {
namespace {

/// Less than a `c10::TensorImpl` takes in any release, and more than lies before the pointer.
constexpr std::size_t kTensorBytesSearched = 96;
/// The version follows a virtual table's address and two reference counts.
constexpr std::size_t kCounterBytesSearched = 28;

struct VersionLayout {
  /// The offset of the pointer to the `c10::TensorImpl`, within the Python object.
  std::size_t impl_offset;
  /// The offset of the pointer to the counter, within the `c10::TensorImpl`.
  std::size_t counter_offset;
  /// The offset of the version, within the counter.
  std::size_t version_offset;
};

std::optional<VersionLayout> version_layout;

std::atomic_ref<std::uint32_t> version_in(char* counter, std::size_t offset) {
  return std::atomic_ref(*reinterpret_cast<std::uint32_t*>(counter + offset));
}

/// `detach()` shares a tensor's counter, `.data` gets a new one, and an inference tensor has none.
std::optional<std::size_t> find_counter_offset(nb::handle tensor, nb::handle inference_tensor) {
  const nb::object sharing = tensor.attr("detach")();
  const nb::object separate = tensor.attr("data");
  const nb::object also_separate = separate.attr("detach")();
  for (std::size_t offset = 0; offset < kTensorBytesSearched; offset += sizeof(void*)) {
    const auto field = [offset](nb::handle each) { return pointer_at(impl_of(each), offset); };
    if (field(tensor) != nullptr && field(tensor) == field(sharing) && field(separate) != nullptr &&
        field(separate) == field(also_separate) && field(tensor) != field(separate) &&
        field(inference_tensor) == nullptr) {
      return offset;
    }
  }
  return std::nullopt;
}

std::optional<VersionLayout> find_version_layout() {
  const nb::module_ package = nb::module_::import_("torch");
  const auto make_tensor = [&](bool is_inference) {
    const nb::object mode = package.attr("inference_mode")(is_inference);
    return mode(package.attr("empty"))(1, nb::arg("device") = "cpu");
  };
  const nb::object tensor = make_tensor(false);
  const std::optional<std::size_t> impl_offset = find_impl_offset(tensor);
  const std::optional<std::size_t> counter_offset = find_counter_offset(tensor, make_tensor(true));
  if (!impl_offset || !counter_offset) return std::nullopt;

  constexpr std::uint32_t kWrites = 7;  // More than either reference count.
  for (std::uint32_t write = 0; write < kWrites; ++write) tensor.attr("zero_")();
  char* const counter = pointer_at(impl_of(tensor), *counter_offset);
  for (std::size_t offset = sizeof(void*); offset < kCounterBytesSearched;
       offset += sizeof kWrites) {
    if (version_in(counter, offset) != kWrites) continue;
    tensor.attr("zero_")();
    if (version_in(counter, offset) != kWrites + 1) break;
    return VersionLayout{*impl_offset, *counter_offset, offset};
  }
  return std::nullopt;
}

}  // namespace

void prepare_version_counters() {
  try {
    version_layout = find_version_layout();
  } catch (const nb::python_error&) {  // NOLINT(bugprone-empty-catch)
    // A mode that was active during the import has refused one of the calls.
  }
}

void advance_version(nb::handle tensor) {
  if (version_layout) {
    const char* const impl = pointer_at(tensor.ptr(), version_layout->impl_offset);
    char* const counter = pointer_at(impl, version_layout->counter_offset);
    if (counter == nullptr) return;
    // A locked increment would stall on the cache miss. Only a thread that writes to the same
    // tensor at the same time could race with this one.
    const std::atomic_ref version = version_in(counter, version_layout->version_offset);
    version.store(version.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  } else if (!nb::cast<bool>(tensor.attr("is_inference")())) {
    nb::module_::import_("torch.autograd.graph").attr("increment_version")(tensor);
  }
}

}  // namespace roundel::python
