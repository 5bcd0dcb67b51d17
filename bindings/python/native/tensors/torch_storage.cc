// A storage has a flag that says whether it may be resized. `Tensor.numpy()` clears it, for the
// same reason as Roundel, but nothing in Python sets it again, and Roundel does not link to
// PyTorch. So `prepare_storage_holds` finds the byte that `numpy()` changes, and a hold writes that
// byte itself.
#include "tensors/torch_storage.h"

#include <algorithm>
#include <list>
#include <optional>
#include <string>
#include <unordered_map>

#include "tensors/torch_impl.h"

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

/// The holds on storages that were resizable, each named by its `c10::StorageImpl`.
///
/// A storage that is still resizable has no hold yet, which is the usual case. Such a first hold is
/// only put on a list, since a hash table's cache misses would add a tenth to a small operation. It
/// enters the table once somebody asks about any storage.
class StorageHolds {
 public:
  struct Hold {
    char* storage = nullptr;
    bool is_counted = false;
    std::list<Hold>::iterator position{};
  };

  bool contains(char* storage) {
    for (Hold& hold : uncounted_) {
      hold.is_counted = true;
      ++counts_[hold.storage];
    }
    counted_.splice(counted_.end(), uncounted_);
    return counts_.contains(storage);
  }

  /// Unless `is_first`, `contains` must just have returned true for the storage.
  Hold& add(char* storage, bool is_first) {
    if (spare_.empty()) spare_.emplace_back();
    Hold& hold = spare_.front() = {storage, !is_first, spare_.begin()};
    list_of(hold).splice(list_of(hold).end(), spare_, hold.position);
    if (hold.is_counted) ++counts_[storage];
    return hold;
  }

  /// Returns whether it was the storage's last hold.
  bool remove(const Hold& hold) {
    spare_.splice(spare_.end(), list_of(hold), hold.position);
    if (!hold.is_counted) return true;
    const auto count = counts_.find(hold.storage);
    if (--count->second > 0) return false;
    counts_.erase(count);
    return true;
  }

 private:
  std::list<Hold>& list_of(const Hold& hold) { return hold.is_counted ? counted_ : uncounted_; }

  /// A hold moves between the three lists, so it keeps its address and costs no allocation.
  std::list<Hold> uncounted_;
  std::list<Hold> counted_;
  std::list<Hold> spare_;
  std::unordered_map<char*, int> counts_;
};

StorageHolds& storage_holds() {
  static auto& holds = *new StorageHolds;
  return holds;
}

std::optional<StorageLayout> find_storage_layout() {
  const nb::module_ package = nb::module_::import_("torch");
  const nb::object tensor =
      package.attr("empty")(1, nb::arg("device") = "cpu", nb::arg("dtype") = package.attr("uint8"));
  const nb::object storage = untyped_storage(tensor);
  const char* const implementation = impl_of(storage);
  const std::optional<std::size_t> pointer_offset = find_impl_offset(storage);
  if (!pointer_offset) return std::nullopt;

  StorageLayout layout{*pointer_offset, 0};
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
  const auto& hold = *static_cast<const StorageHolds::Hold*>(context);
  char& is_resizable = hold.storage[storage_layout.value().flag_offset];
  if (storage_holds().remove(hold)) is_resizable = 1;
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

bool is_storage_held(nb::handle storage) { return storage_holds().contains(impl_of(storage)); }

MemoryHold hold_torch_storage(nb::handle tensor, bool is_on_cpu) {
  nb::object storage = untyped_storage(tensor);
  if (!is_on_cpu || !storage_layout) return MemoryHold(std::move(storage));
  char* const implementation = pointer_at(storage.ptr(), storage_layout->pointer_offset);
  char& is_resizable = implementation[storage_layout->flag_offset];
  // A storage that never was resizable must not become so when the hold ends.
  if (is_resizable == 0 && !storage_holds().contains(implementation))
    return MemoryHold(std::move(storage));
  StorageHolds::Hold& hold = storage_holds().add(implementation, is_resizable != 0);
  is_resizable = 0;
  return MemoryHold(std::move(storage), end_hold, &hold);
}

}  // namespace roundel::python
