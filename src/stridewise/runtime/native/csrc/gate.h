// Some ops are called all the time, and only a few of their calls can gain. This turns the others
// away before any guard is made, and for the usual signatures before their arguments are boxed.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <optional>

namespace stridewise {

inline std::atomic<int64_t> min_gated_elements;  // of a call's tensors together

// With `even_dense`, a call passes even if its tensors are dense and laid out alike, and at any
// size if one `is_misread`. If the op `writes` its first tensor, none of the others may share that
// memory: no guard says how they lie.
struct Gate {
  bool even_dense, writes;

  template <class... Arguments>
  bool passes(const Arguments&... arguments) const {
    Tensors tensors;
    (collect(tensors, arguments), ...);
    int64_t elements = 0;
    for (const at::Tensor* tensor : tensors) elements += tensor->numel();
    const bool large = !tensors.empty() && elements >= min_gated_elements;
    if (!large && !(even_dense && std::ranges::any_of(tensors, is_misread))) return false;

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

 private:
  using Tensors = c10::SmallVector<const at::Tensor*, 8>;

  // Whether PyTorch takes a channels-last image for channels-first, by a dimension of size 1.
  static bool is_misread(const at::Tensor* tensor) {
    return tensor->dim() > 3 && tensor->has_storage() && tensor->stride(1) == 1 &&
           !tensor->is_contiguous() &&
           tensor->suggest_memory_format() == c10::MemoryFormat::Contiguous;
  }

  static void collect(Tensors& found, const at::Tensor& tensor) { found.push_back(&tensor); }

  static void collect(Tensors& found, const at::ITensorListRef& list) {
    for (const at::Tensor& tensor : list) found.push_back(&tensor);
  }

  static void collect(Tensors& found, c10::ArrayRef<c10::IValue> boxed) {
    for (const c10::IValue& value : boxed[0].isList() ? boxed[0].toListRef() : boxed) {
      if (value.isTensor()) found.push_back(&value.toTensor());
    }
  }

  template <class Other>
  static void collect(Tensors&, const Other&) {}
};

// PyTorch gives out a kernel for boxed calls only. An explicit instantiation may name the private
// member that also takes unboxed ones.
const c10::KernelFunction& unboxed(const c10::SafeKernelFunction& kernel);

template <c10::KernelFunction c10::SafeKernelFunction::* member>
struct Opener {
  friend const c10::KernelFunction& unboxed(const c10::SafeKernelFunction& kernel) {
    return kernel.*member;
  }
};
template struct Opener<&c10::SafeKernelFunction::kernel_>;

struct Gated {
  c10::OperatorHandle op;
  Gate gate;
  c10::KernelFunction stock, behind;  // the second takes the calls that pass
};

template <class Signature>
struct UnboxedGate;

template <class Result, class... Arguments>
struct UnboxedGate<Result(Arguments...)> {
  Gated parts;

  Result operator()(c10::DispatchKeySet keys, Arguments... given) const {
    const c10::KernelFunction& kernel = parts.gate.passes(given...) ? parts.behind : parts.stock;
    return kernel.call<Result, Arguments...>(parts.op, keys, given...);
  }
};

template <class Signature, class... Others>
std::optional<torch::CppFunction> gate_for_any_of(const Gated& parts) {
  try {
    parts.op.typed<Signature>();  // throws unless that is the op's
    return torch::CppFunction(UnboxedGate<Signature>{parts});
  } catch (const c10::Error&) {
    if constexpr (sizeof...(Others) > 0) return gate_for_any_of<Others...>(parts);
    return std::nullopt;
  }
}

// None if the op has another signature.
inline std::optional<torch::CppFunction> unboxed_gate(const Gated& parts) {
  if (!parts.stock.isValidUnboxed()) return std::nullopt;  // such as one with symbolic sizes
  using In = const at::Tensor&;
  using InOut = at::Tensor&;
  using Number = const at::Scalar&;
  return gate_for_any_of<at::Tensor(In), at::Tensor(In, In), at::Tensor(In, In, Number),
                         InOut(InOut), InOut(InOut, In), InOut(InOut, In, Number),
                         InOut(InOut, In, bool), at::Tensor(const at::ITensorListRef&, int64_t)>(
      parts);
}

}  // namespace stridewise
