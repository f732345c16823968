// Reads the descriptions that Python writes: arrays of 64-bit words. A struct is its members, in
// order. A list is its length, and then its items.
#pragma once

#include <cstdint>
#include <type_traits>
#include <vector>

namespace stridewise {

struct Reader {
  const int64_t* next;

  template <class T = int64_t>
  T one() {
    if constexpr (std::is_class_v<T>) {
      return T(*this);
    } else {
      return (T)*next++;  // a number, an enumeration or a pointer
    }
  }

  template <class T = int64_t>
  std::vector<T> list() {
    std::vector<T> items;
    for (int64_t left = one(); left > 0; --left) items.push_back(one<T>());
    return items;
  }
};

}  // namespace stridewise
