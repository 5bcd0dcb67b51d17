#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "runtime/ops/operation.h"
#include "runtime/ops/validation.h"

namespace roundel {

/// A hash table of the named operations in flight, which detects a name that is used twice. It is
/// intrusive: operations are chained through their own `NameLink`, so a name is hashed once and
/// needs no allocation.
class NameTable {
 public:
  /// Returns false if another operation holds the name.
  bool insert(Operation& operation) {
    const std::size_t hash = std::hash<std::string>()(operation.request.name);
    for (const Operation* other = bucket(hash); other != nullptr; other = other->name_link.next) {
      if (other->name_link.hash == hash && collide(other->request, operation.request)) return false;
    }
    if (++size_ > buckets_.size() / 2) grow();
    link(operation, hash);
    return true;
  }

  /// Does nothing if the operation holds no name.
  void erase(Operation& operation) {
    NameLink& own = operation.name_link;
    if (!std::exchange(own.is_linked, false)) return;
    Operation** place = &bucket(own.hash);
    while (*place != &operation) place = &(*place)->name_link.next;
    *place = own.next;
    --size_;
  }

 private:
  static bool collide(const Request& a, const Request& b) {
    return a.name == b.name && a.collective == b.collective && a.process_set == b.process_set &&
           (!is_pairwise(a.collective) || a.root == b.root);
  }

  Operation*& bucket(std::size_t hash) { return buckets_[hash & (buckets_.size() - 1)]; }

  void link(Operation& operation, std::size_t hash) {
    operation.name_link = {hash, std::exchange(bucket(hash), &operation), true};
  }

  void grow() {
    for (Operation* next : std::exchange(buckets_, std::vector<Operation*>(2 * buckets_.size()))) {
      while (Operation* operation = next) {
        next = operation->name_link.next;
        link(*operation, operation->name_link.hash);
      }
    }
  }

  std::vector<Operation*> buckets_ = std::vector<Operation*>(64);  // Always a power of two.
  std::size_t size_ = 0;
};

}  // namespace roundel
