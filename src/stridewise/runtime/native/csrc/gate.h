// Some ops are called all the time, and only a few of their calls can gain. This turns the others
// away before any guard is made.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <atomic>

namespace stridewise {

inline std::atomic<int64_t> min_gated_elements;  // of a call's tensors together

// With `even_dense`, a call passes even if its tensors are dense and laid out alike. If the op
// `writes` its first tensor, none of the others may share that memory: no guard says how they lie.
inline bool passes_gate(c10::ArrayRef<c10::IValue> arguments, bool even_dense, bool writes) {
  c10::SmallVector<const at::Tensor*, 8> tensors;
  int64_t elements = 0;
  for (const c10::IValue& value : arguments[0].isList() ? arguments[0].toListRef() : arguments) {
    if (!value.isTensor()) continue;
    tensors.push_back(&value.toTensor());
    elements += tensors.back()->numel();
  }
  if (tensors.empty() || elements < min_gated_elements) return false;

  const at::Tensor& first = *tensors[0];
  bool alike = !even_dense;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = *tensors[i];
    if (!tensor.has_storage() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return false;
    if (!tensor.is_floating_point() || tensor.device() != first.device()) return false;
    if (writes && i > 0 && tensor.is_alias_of(first)) return false;
    alike = alike && tensor.dtype() == first.dtype() && tensor.sizes() == first.sizes() &&
            tensor.strides() == first.strides() && tensor.is_non_overlapping_and_dense();
  }
  return !alike;
}

}  // namespace stridewise
