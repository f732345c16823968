// The native core: one boxed kernel that stands in front of each of our Python kernels. On a hit it
// follows a memo, without Python. On a miss the Python kernel serves the call, and may file a memo.
// Nothing here is ever destroyed, since another thread may still run an op while the process exits.

#include <torch/library.h>

#include <mutex>
#include <optional>
#include <unordered_map>

#include "gate.h"
#include "guards.h"
#include "memo.h"

namespace stridewise {
namespace {

// These three are the enumerations of `core.py`.
enum class Kind : int8_t { kBackend, kComposite, kAlwaysOn, kIfStrided, kIfLarge };
enum class Context : int8_t { kUsual, kExcluded, kPassing, kReplaying };
enum Flag : int8_t { kEnabled = 1, kBypassed = 2, kRetired = 4 };

std::atomic<int64_t> state;    // `Flag`s, and above them a number for Stridewise's settings
std::atomic<int64_t> changes;  // counts the events that may outdate a memo in the making
thread_local Context context;

// Keeps the memos that were used lately. They age by generations, as plans do in Python.
class Table {
 public:
  struct Entry {
    std::vector<int64_t> guards;
    Memo memo;
  };

  std::shared_ptr<const Entry> find(const Guards& guards) {
    const uint64_t hash = guards.hash();
    const std::lock_guard lock(mutex_);
    std::shared_ptr<const Entry> entry;
    if (const auto young = young_.find(hash); young != young_.end()) {
      entry = young->second;
    } else if (const auto old = old_.find(hash); old != old_.end()) {
      insert(hash, entry = old->second);
    }
    return entry && std::ranges::equal(entry->guards, guards.words) ? entry : nullptr;
  }

  void put(const Guards& guards, Memo memo, int64_t changes_before) {
    const std::vector<int64_t> words(guards.words.begin(), guards.words.end());
    const auto entry = std::make_shared<const Entry>(Entry{words, std::move(memo)});
    const std::lock_guard lock(mutex_);
    if (changes == changes_before) insert(guards.hash(), entry);
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    ++changes;
    young_.clear();
    old_.clear();
  }

 private:
  static constexpr size_t kGeneration = 8192;

  void insert(uint64_t hash, const std::shared_ptr<const Entry>& entry) {
    if (young_.size() >= kGeneration) old_ = std::exchange(young_, {});
    young_[hash] = entry;
  }

  std::mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<const Entry>> young_, old_;
};

Table* table = new Table;

struct Hook;

// The call that Python is serving on this thread.
struct Miss {
  const Hook* unclaimed;  // its hook, if Python may file a memo and has yet to say that it will
  std::optional<Memo> memo;
  Miss* outer = std::exchange(innermost, this);
  static inline thread_local Miss* innermost = nullptr;

  explicit Miss(const Hook* hook) : unclaimed(hook) {}
  ~Miss() { innermost = outer; }
};

struct Hook final : c10::OperatorKernel {
  const c10::OperatorHandle op;
  const Kind kind;
  const uint64_t scalar_mask;  // see `Guards`
  const size_t arity = op.schema().arguments().size();
  const bool returns_list = op.schema().returns()[0].type()->kind() == c10::TypeKind::ListType;
  const bool is_gated = kind >= Kind::kIfStrided;
  const Gate gate{kind == Kind::kIfLarge, op.schema().is_mutable()};
  std::optional<c10::SafeKernelFunction> stock, python;

  Hook(const c10::OperatorHandle& handle, Kind which, uint64_t scalars)
      : op(handle), kind(which), scalar_mask(scalars) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, Stack* stack) const {
    const auto to_stock = [&](Stack& given) { stock->callBoxed(op, keys, &given); };
    const int64_t now = state;
    const Context here = context;
    const bool switched = stock && kind != Kind::kAlwaysOn;
    // In a checkpoint, only Python knows which side has to take a composite.
    const bool checkpointed =
        here == Context::kReplaying || (kind == Kind::kComposite && may_be_checkpointed());
    const bool idle = !checkpointed && (here == Context::kPassing || !(now & kEnabled));
    if ((switched && idle) || (stock && (now & kRetired))) return to_stock(*stack);

    const size_t base = stack->size() - arity;
    const auto arguments = c10::ArrayRef<IValue>(*stack).slice(base);
    if (is_gated && !gate.passes(arguments)) return to_stock(*stack);
    Guards guards(arguments, scalar_mask);
    const bool bypassed = checkpointed || (now & kBypassed);
    if (!guards.plain && stock && (guards.named || (switched && !bypassed))) {
      return to_stock(*stack);
    }
    if (!guards.plain || bypassed) return to_python(keys, stack);

    guards.add(reinterpret_cast<intptr_t>(this), keys.raw_repr(), now, here);
    const size_t before_switches = guards.words.size();
    guards.add_switches();
    if (const auto entry = table->find(guards)) {
      if (entry->memo.passes) return to_stock(*stack);
      if (!entry->memo.follow(*stack, base, to_stock)) return to_python(keys, stack);
      if (returns_list) make_list(*stack, base);
      return;
    }

    const int64_t changes_before = changes;
    Miss miss(this);
    python->callBoxed(op, keys, stack);
    // Another thread may have changed a setting or a switch before Python read it.
    Guards after = guards;
    after.words.resize(before_switches);
    after.add_switches();
    if (miss.memo && state == now && after.words == guards.words) {
      table->put(guards, std::move(*miss.memo), changes_before);
    }
  }

  void to_python(c10::DispatchKeySet keys, Stack* stack) const {
    const Miss unfiled(nullptr);
    python->callBoxed(op, keys, stack);
  }

  static void make_list(Stack& stack, size_t base) {
    c10::List<at::Tensor> tensors;
    for (size_t i = base; i < stack.size(); ++i) tensors.push_back(std::move(stack[i]).toTensor());
    stack.resize(base);
    stack.emplace_back(std::move(tensors));
  }
};

const Hook* site_hook;

// Runs a plan for Python, which has looked it up itself. Gives whether it could start.
void execute(const c10::OperatorHandle&, Stack* stack) {
  const size_t base = stack->size() - 3;
  const Plan& plan = **reinterpret_cast<const std::shared_ptr<const Plan>*>((*stack)[base].toInt());
  Addresses addresses;
  Scalars scalars;
  for (const IValue& item : (*stack)[base + 1].toListRef()) addresses.push_back(address_of(item));
  for (const IValue& item : (*stack)[base + 2].toListRef())
    scalars.push_back(float(item.toDouble()));
  Stack outputs;
  const bool started = plan.run(addresses, scalars, outputs);
  Hook::make_list(outputs, 0);
  stack->resize(base);
  torch::jit::push(*stack, started, std::move(outputs[0]));
}

torch::Library& new_library(torch::Library::Kind kind, std::string_view space,
                            std::optional<c10::DispatchKey> key) {
  return *new torch::Library(kind, std::string(space), key, __FILE__, __LINE__);
}

// No exception may cross into ctypes. A failure gives null, false or 0.
template <class Work>
auto or_null(const Work& work) -> decltype(work()) {
  try {
    return work();
  } catch (const std::exception&) {
    return {};
  }
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

void call_site(Stack& stack) {
  stack.resize(site_hook->arity);
  (*site_hook)(site_hook->op, c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

#pragma GCC visibility push(default)
extern "C" {

bool sw_start(const char* variable) {
  return or_null([&] {
    watched_variable = variable;
    new_library(torch::Library::FRAGMENT, "stridewise_core", std::nullopt)
        .def("execute(int plan, Tensor?[] operands, float[] scalars) -> (bool, Tensor[])")
        .impl("execute", torch::dispatch(c10::DispatchKey::CPU,
                                         torch::CppFunction::makeFromBoxedFunction<execute>()));
    return true;
  });
}

const c10::OperatorHandle* sw_op(const char* name, const char* overload) {
  return or_null([&] {
    return new c10::OperatorHandle(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload));
  });
}

int64_t sw_dtype(const char* name) {
  return or_null([&] { return int64_t(c10::getStringToDtypeMap().at(name)); });
}

// The first step of hooking an op, before its Python kernel is registered. The kernel that serves
// `device` until then is stock's. An op of our own has none, and names no device.
Hook* sw_prepare_hook(const c10::OperatorHandle* op, const char* device, Kind kind,
                      uint64_t scalar_mask) {
  Hook* hook = or_null([&] { return new Hook(*op, kind, scalar_mask); });
  if (hook && *device) {
    hook->stock = or_null([&] {
      return std::optional(op->getComputedKernelForDispatchKey(c10::parseDispatchKey(device)));
    });
  }
  return hook;
}

// The second step: the hook takes the place of the Python kernel, which is registered under `key`.
bool sw_install_hook(Hook* hook, const char* device, const char* key, bool serves_sites) {
  return or_null([&] {
    hook->python = hook->op.getComputedKernelForDispatchKey(c10::parseDispatchKey(device));
    if (serves_sites) site_hook = hook;
    IgnoreWarnings about_overriding;
    const c10::WarningUtils::WarningHandlerGuard quiet(&about_overriding);
    const c10::OperatorName& name = hook->op.operator_name();
    torch::Library& library =
        new_library(torch::Library::IMPL, name.getNamespace().value(), c10::parseDispatchKey(key));
    library.impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::unique_ptr<Hook>(hook)));
    if (hook->is_gated && hook->stock) {
      const auto boxed = hook->op.getComputedKernelForDispatchKey(c10::parseDispatchKey(key));
      auto front = unboxed_gate({hook->op, hook->gate, unboxed(*hook->stock), unboxed(boxed)});
      if (front) library.impl(c10::toString(name).c_str(), std::move(*front));
    }
    return true;
  });
}

void sw_set_state(int64_t value) {
  ++changes;
  state = value;
}

void sw_set_context(Context value) { context = value; }

void sw_set_gate(int64_t elements) { min_gated_elements = elements; }

void sw_forget_memos() { table->clear(); }

// In a forked child, a thread that no longer exists may hold the table's mutex.
void sw_abandon_memos() { table = new Table; }

void sw_allocate_with(const c10::OperatorHandle* op) { allocating_op = op; }

std::shared_ptr<const Plan>* sw_new_plan(const int64_t* words) {
  return or_null([&] {
    Reader reader{words};
    return new std::shared_ptr(std::make_shared<const Plan>(reader));
  });
}

void sw_free_plan(std::shared_ptr<const Plan>* plan) { delete plan; }

// Whether this hook's Python kernel may file a memo for the call that it has just been given.
bool sw_claim(const Hook* hook) {
  Miss* miss = Miss::innermost;
  return miss && miss->unclaimed == hook && std::exchange(miss->unclaimed, nullptr);
}

void sw_file(const int64_t* words) {
  Reader reader{words};
  Miss::innermost->memo = or_null([&] { return std::optional(Memo(reader)); });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace stridewise
