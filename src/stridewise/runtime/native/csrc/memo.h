// A memo is what Python did for a call, as data: `memos.py` records it, and this repeats it.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include <bit>
#include <memory>

#include "plan.h"

namespace stridewise {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Calls the op `stridewise_core::call`, whose arguments are a site and some tensors.
void call_site(Stack& stack);

// The autograd node of a plan. Its backward pass is a site's call, on the saved tensors and then
// the outputs' gradients.
struct Backward : torch::autograd::Function<Backward> {
  static constexpr bool is_traceable = true;  // Python then runs it in PyTorch's own ops

  struct Forward {
    int64_t site;
    variable_list saved, outputs;
  };

  static variable_list forward(AutogradContext* context, Forward* done, at::TensorList) {
    // Compiled autograd would make a number symbolic.
    context->saved_data["site"] = std::to_string(done->site);
    context->save_for_backward(std::move(done->saved));
    context->set_materialize_grads(false);
    return std::move(done->outputs);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    Stack stack{int64_t(std::stoll(context->saved_data["site"].toStringRef()))};
    for (at::Tensor& saved : context->get_saved_variables()) stack.emplace_back(std::move(saved));
    stack.insert(stack.end(), gradients.begin(), gradients.end());
    call_site(stack);
    variable_list results(1);  // `done` has no gradient
    for (IValue& result : stack) results.push_back(std::move(result).toTensor());
    return results;
  }
};

// A copy of a value, in a dtype.
struct Copy {
  int64_t source;
  c10::ScalarType dtype;

  explicit Copy(Reader& in) : source(in.one()), dtype(in.one<c10::ScalarType>()) {}
};

struct Scalar {
  int64_t source;  // a value, or -1 for the constant
  double constant;

  explicit Scalar(Reader& in) : source(in.one()), constant(std::bit_cast<double>(in.one())) {}
};

// A list of flags that takes an argument's place, such as an `output_mask`.
struct Mask {
  int64_t position;
  std::vector<int64_t> flags;

  explicit Mask(Reader& in) : position(in.one()), flags(in.list()) {}
};

// A memo counts its values in one list, which is the top of the stack: the call's arguments, the
// items of the first if that is a list, the copies, the plan's outputs, and the results of the
// delegate. Each part is optional.
struct Memo {
  bool passes;  // the whole call is stock's, so the other members do not count
  std::vector<Copy> copies;
  std::shared_ptr<const Plan> plan;
  std::vector<int64_t> operands;
  std::vector<Scalar> scalars;
  int64_t site;  // of the backward pass, or 0 if none is recorded
  std::vector<int64_t> inputs, saved, outputs;
  int64_t delegated;              // how many of the first arguments the delegate takes, if any
  const c10::OperatorHandle* op;  // the delegate; null for stock's kernel
  std::vector<Mask> masks;
  std::vector<int64_t> returned;  // -1 stands for an undefined tensor

  explicit Memo(Reader& in)
      : passes(in.one<bool>()),
        copies(in.list<Copy>()),
        plan(shared(in.one<const std::shared_ptr<const Plan>*>())),
        operands(in.list()),
        scalars(in.list<Scalar>()),
        site(in.one()),
        inputs(in.list()),
        saved(in.list()),
        outputs(in.list()),
        delegated(in.one()),
        op(in.one<const c10::OperatorHandle*>()),
        masks(in.list<Mask>()),
        returned(in.list()) {}

  // Replaces the arguments, from `base` on, by the returned values. If the plan cannot start, it
  // leaves them and returns false.
  template <class Stock>
  bool follow(Stack& stack, size_t base, const Stock& stock) const {
    const size_t given = stack.size();
    if (stack[base].isList()) {
      const IValue list = stack[base];
      stack.insert(stack.end(), list.toListRef().begin(), list.toListRef().end());
    }
    for (const Copy& copy : copies) {
      stack.emplace_back(stack[base + copy.source].toTensor().to(copy.dtype, false, true));
    }
    if (plan && !run_plan(stack, base)) {
      stack.resize(given);
      return false;
    }
    if (site) record(&stack[base]);
    if (delegated) {
      Stack call(&stack[base], &stack[base] + delegated);
      for (const Mask& mask : masks) {
        call[mask.position] = std::vector<bool>(mask.flags.begin(), mask.flags.end());
      }
      op ? op->callBoxed(call) : stock(call);
      stack.insert(stack.end(), call.begin(), call.end());
    }
    c10::SmallVector<IValue, 4> results;
    for (int64_t i : returned) results.push_back(i < 0 ? IValue(at::Tensor()) : stack[base + i]);
    stack.resize(base);
    for (IValue& result : results) stack.push_back(std::move(result));
    return true;
  }

 private:
  static std::shared_ptr<const Plan> shared(const std::shared_ptr<const Plan>* owner) {
    return owner ? *owner : nullptr;
  }

  bool run_plan(Stack& stack, size_t base) const {
    Addresses addresses;
    Scalars values;
    for (int64_t i : operands) addresses.push_back(address_of(stack[base + i]));
    for (const auto& [i, constant] : scalars) {
      values.push_back(float(i < 0 ? constant : stack[base + i].toScalar().toDouble()));
    }
    return plan->run(addresses, values, stack);
  }

  void record(IValue* values) const {
    const auto tensors = [&](const std::vector<int64_t>& indices) {
      variable_list found;
      found.reserve(indices.size());
      for (int64_t i : indices) found.push_back(values[i].toTensor());
      return found;
    };
    Backward::Forward done{site, tensors(saved), tensors(outputs)};
    const variable_list results = Backward::apply(&done, at::TensorList(tensors(inputs)));
    for (size_t i = 0; i < outputs.size(); ++i) values[outputs[i]] = results[i];
  }
};

}  // namespace stridewise
