// A call's guards: all that Python's decisions may depend on, as a list of words.
#pragma once

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/core/ivalue.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/graph_task.h>

#include <bit>
#include <cmath>
#include <cstdlib>
#include <string>

// `ATen/autocast_mode.h` declares this, but includes the header of every op: 7,000 more files.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
}

namespace stridewise {

// The name of an environment variable that PyTorch reads on each call, if there is one.
inline std::string& watched_variable = *new std::string;

// The types of this function's arguments are strings in PyTorch 2.9, and enumerations later.
template <class Precision, class Backend, class Op>
int64_t tf32_switches(Precision (at::Context::*get)(Backend, Op) const) {
  const at::Context& context = at::globalContext();
  if constexpr (std::is_enum_v<Precision>) {
    return 16 * int64_t((context.*get)(Backend::CUDA, Op::CONV)) +
           int64_t((context.*get)(Backend::CUDA, Op::MATMUL));
  } else {
    return 2 * ((context.*get)("cuda", "conv") == "tf32") +
           ((context.*get)("cuda", "matmul") == "tf32");
  }
}

// As `torch_api.may_be_checkpointed`.
inline bool may_be_checkpointed() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return at::SavedTensorDefaultHooks::get_hooks().has_value() ||
         torch::autograd::get_current_graph_task_id() != -1 ||
         !(state.get_fw_grad_mode() || state.get_inference_mode());
}

// Python cannot be given a named tensor by a boxed kernel. Recent PyTorch has none.
template <class Tensor>
bool has_names(const Tensor& tensor) {
  if constexpr (requires { tensor.has_names(); }) return tensor.has_names();
  return false;
}

class Guards {
 public:
  using Words = c10::SmallVector<int64_t, 160>;

  Words words;
  bool plain = true;   // whether the words describe every argument
  bool named = false;  // whether any is a named tensor

  // Bit i of `scalar_mask` says that argument i is a scalar that kernels read at run time.
  Guards(c10::ArrayRef<c10::IValue> arguments, uint64_t scalar_mask) {
    for (const c10::IValue& argument : arguments) {
      if ((scalar_mask & 1) && is_any_scalar(argument)) {
        add(kRunTime);
      } else {
        add_value(argument);
      }
      scalar_mask >>= 1;
    }
  }

  void add_switches() {
    const at::Context& context = at::globalContext();
    const c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
    int64_t flags = 0;
    for (bool flag : {autograd.get_grad_mode(), autograd.get_inference_mode(),
                      context.deterministicAlgorithms(), context.userEnabledCuDNN(),
                      context.userEnabledFlashSDP(), context.userEnabledMemEfficientSDP(),
                      context.userEnabledMathSDP(), context.userEnabledCuDNNSDP(),
                      context.userEnabledOverrideableSDP()}) {
      flags = 2 * flags + flag;
    }
    const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
    add(flags, local.included_.raw_repr(), local.excluded_.raw_repr(),
        at::autocast::get_autocast_dtype(c10::kCUDA), at::autocast::get_autocast_dtype(c10::kCPU),
        has_fp32_ ? tf32_switches(&at::Context::float32Precision) : 0);
    if (const char* text = watched_variable.empty() ? "" : std::getenv(watched_variable.c_str())) {
      add_text(text);
    }
  }

  template <class... Values>
  void add(Values... values) {
    (words.push_back(static_cast<int64_t>(values)), ...);
  }

  uint64_t hash() const {
    uint64_t hash = 0;
    for (int64_t word : words) hash = (std::rotl(hash, 23) ^ word) * 0x9E3779B97F4A7C15;
    return hash;
  }

 private:
  static constexpr size_t kVectorBytes = 16;
  enum Tag : int8_t { kNone, kTensor, kInt, kDouble, kBool, kText, kList, kRunTime };

  // As `operator.fits_fp32`, without 0 and 1, which an operator may have plans of their own for.
  static bool is_any_scalar(const c10::IValue& value) {
    if (!value.isDouble() && !value.isInt()) return false;
    const double number = value.isInt() ? double(value.toInt()) : value.toDouble();
    return number != 1 && 1.5e-45 <= std::abs(number) && std::abs(number) <= 3.4028234e38;
  }

  void add_value(const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) {
      add_tensor(value.toTensor());
    } else if (value.isTensor() || value.isNone()) {
      add(kNone);
    } else if (value.isInt()) {
      add(kInt, value.toInt());
    } else if (value.isBool()) {
      add(kBool, value.toBool());
    } else if (value.isDouble()) {
      add(kDouble, std::bit_cast<int64_t>(value.toDouble()));
    } else if (value.isString()) {
      add_text(value.toStringView());
    } else if (value.isList()) {
      add(kList, value.toListRef().size());
      for (const c10::IValue& item : value.toListRef()) add_value(item);
    } else {
      plain = false;
    }
  }

  void add_text(std::string_view text) {
    add(kText, text.size());
    words.append(text.begin(), text.end());
  }

  void add_tensor(const at::Tensor& tensor) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet kPlain{
        Key::CPU,         Key::CUDA,         Key::AutogradCPU,    Key::AutogradCUDA,
        Key::AutocastCPU, Key::AutocastCUDA, Key::ADInplaceOrView};
    const uint64_t keys = tensor.key_set().raw_repr();
    if ((keys & ~kPlain.raw_repr()) || !tensor.has_storage() || tensor._fw_grad(0).defined()) {
      plain = false;
      named |= has_names(tensor);
      return;
    }
    // A memo names a tensor by its position, so it matters which arguments are the same one.
    const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    const auto same_as = std::find(seen_.begin(), seen_.end(), impl) - seen_.begin();
    seen_.push_back(impl);
    const auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    has_fp32_ |= tensor.scalar_type() == c10::kFloat;
    add(kTensor, keys, tensor.scalar_type(), tensor.get_device(), tensor.requires_grad(), same_as,
        address ? address % kVectorBytes : kVectorBytes, tensor.dim());
    words.append(tensor.sizes().begin(), tensor.sizes().end());
    words.append(tensor.strides().begin(), tensor.strides().end());
  }

  c10::SmallVector<const c10::TensorImpl*, 16> seen_;
  bool has_fp32_ = false;
};

}  // namespace stridewise
