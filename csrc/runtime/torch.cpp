// Everything that calls into torch: reading tensors, allocating them, and borrowing its threads.
#include "torch.h"

#include <atomic>
#include <exception>
#include <map>
#include <string>

#include "dlpack.h"
#include "parallel.h"
#include "platform.h"
#include "tensor.h"

namespace py = pybind11;

namespace torchnn {
namespace {

using Status = std::int32_t;  // of torch's stable C interface; 0 is success
using Handle = void*;         // an at::Tensor*

// The Python objects are never released, as the interpreter may be gone by the time of exit.
struct {
  const dlpack::ExchangeApi* exchange;
  py::handle tensor_type, parameter_type, is_neg, empty_like, make_template;

  struct DtypeNames {
    py::handle object;
    std::int32_t code;
  };
  std::map<Dtype, DtypeNames> dtypes;
  std::int32_t cpu_code;

  // Each of these may be null, and then a slower way is taken.
  Status (*parallel_for)(Index begin, Index end, Index grain, LoopBody, void* context);
  Status (*thread_count)(std::uint32_t*);
  Status (*storage_size)(Handle, Index*), (*storage_offset)(Handle, Index*);
  Status (*empty_strided)(Index ndim, const Index* shape, const Index* strides, std::int32_t dtype,
                          std::int32_t device_type, std::int32_t device_index, Handle*);
  Status (*delete_handle)(Handle);
  PyObject* (*wrap)(Handle);
} torch;

// A tensor object holds its at::Tensor right after the object header. That layout is private to
// torch, so `connect` verifies it.
Handle handle_of(PyObject* tensor) { return tensor + 1; }

// The size of a tensor's storage in bytes, and the tensor's offset into it in elements.
std::pair<Index, Index> storage_of(py::handle tensor) {
  Index bytes, offset;
  if (torch.storage_size && torch.storage_size(handle_of(tensor.ptr()), &bytes) == 0 &&
      torch.storage_offset(handle_of(tensor.ptr()), &offset) == 0) {
    return {bytes, offset};
  }
  return {tensor.attr("untyped_storage")().attr("nbytes")().cast<Index>(),
          tensor.attr("storage_offset")().cast<Index>()};
}

Dtype dtype_of(const dlpack::Tensor& tensor) {
  if (tensor.type_code == dlpack::kFloat && tensor.bits == 32) return Dtype::float32;
  if (tensor.type_code == dlpack::kFloat && tensor.bits == 64) return Dtype::float64;
  if (tensor.type_code == dlpack::kFloat && tensor.bits == 16) return Dtype::float16;
  if (tensor.type_code == dlpack::kBfloat) return Dtype::bfloat16;
  if (tensor.type_code == dlpack::kBool) return Dtype::boolean;
  return tensor.type_code == dlpack::kInt && tensor.bits == 64 ? Dtype::int64 : Dtype::other;
}

// Whether `strides` are exactly those of a new contiguous tensor.
bool has_default_strides(const View& view) {
  Index stride = 1;
  for (int dim = view.ndim; dim-- > 0; stride *= view.shape[dim]) {
    if (view.strides[dim] != stride) return false;
  }
  return true;
}

// Writes the shape (*leading, *last) and its contiguous strides. Gives the number of elements, or 0
// if there are too many of those or of dimensions.
Index lay_out(const Index* leading, int count, std::initializer_list<Index> last, Index* shape,
              Index* strides) {
  const int ndim = count + int(last.size());
  if (ndim > Pool::kMostDims) return 0;
  std::copy(last.begin(), last.end(), std::copy_n(leading, count, shape));
  Index stride = 1;
  for (int dim = ndim; dim-- > 0;) {
    strides[dim] = stride;
    if (__builtin_mul_overflow(stride, shape[dim], &stride)) return 0;
  }
  return stride;
}

// Allocates through torch's C interface, which skips argument parsing and the dispatcher. Gives
// null if it cannot.
PyObject* allocate_directly(Dtype dtype, const Index* leading, int count,
                            std::initializer_list<Index> last) {
  const int ndim = count + int(last.size());
  Index shape[Pool::kMostDims] = {}, strides[Pool::kMostDims] = {};
  if (!torch.wrap || !lay_out(leading, count, last, shape, strides)) return nullptr;
  Handle handle;
  const std::int32_t code = torch.dtypes.at(dtype).code;
  if (torch.empty_strided(ndim, shape, strides, code, torch.cpu_code, -1, &handle)) return nullptr;
  PyObject* object = torch.wrap(handle);
  torch.delete_handle(handle);
  return own(object).release().ptr();
}

// Python cannot say whether this thread holds the GIL once a subinterpreter has existed.
thread_local bool is_inside_loop = false;

Index count_torch_threads() {
  std::uint32_t count = 1;
  if (torch.thread_count && !is_inside_loop) torch.thread_count(&count);
  return count;
}

void run_on_torch_threads(Index count, Index grain, LoopBody body, void* context) {
  if (is_inside_loop) return body(0, count, context);
  // The C interface would reduce an exception to a status code, so it is carried around it.
  struct Task {
    LoopBody body;
    void* context;
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  } task{body, context};
  const auto run = [](Index begin, Index end, void* address) {
    Task& task = *static_cast<Task*>(address);
    is_inside_loop = true;
    try {
      task.body(begin, end, task.context);
    } catch (...) {
      if (!task.failed.exchange(true)) task.error = std::current_exception();
    }
    is_inside_loop = false;
  };
  Status status = 0;
  PyThreadState* thread = PyEval_SaveThread();
  if (torch.parallel_for && count > grain) {
    status = torch.parallel_for(0, count, grain, run, &task);
  } else {
    run(0, count, &task);
  }
  PyEval_RestoreThread(thread);
  if (task.error) std::rethrow_exception(task.error);
  if (status != 0) throw std::runtime_error("torch_parallel_for failed");
}

}  // namespace

void connect(py::module_ module, py::object make_template, py::object find) {
  const auto keep = [](py::object object) { return object.release(); };
  torch.tensor_type = keep(module.attr("Tensor"));
  torch.parameter_type = keep(module.attr("nn").attr("Parameter"));
  torch.is_neg = keep(torch.tensor_type.attr("is_neg"));
  torch.empty_like = keep(module.attr("empty_like"));
  torch.make_template = keep(make_template);
  const py::capsule capsule = torch.tensor_type.attr("__dlpack_c_exchange_api__");
  torch.exchange = capsule.get_pointer<dlpack::ExchangeApi>();
  require(torch.exchange->major == 1 && torch.exchange->describe,
          "torch speaks an unknown version of DLPack");

  const auto link = [&](auto& function, const std::string& name) {
    const auto address = find(name).cast<std::uintptr_t>();
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(address);
    return address != 0;
  };
  link(torch.parallel_for, "torch_parallel_for");
  link(torch.thread_count, "torch_get_num_threads");
  run_on_threads = run_on_torch_threads, thread_count = count_torch_threads;

  // An at::Tensor is one pointer, which Python shows as `_cdata`.
  const py::object probe = module.attr("empty")(1, py::arg("device") = "cpu");
  const py::int_ pointer(*static_cast<std::uintptr_t*>(handle_of(probe.ptr())));
  const bool has_handles = py::hasattr(probe, "_cdata") && pointer.equal(probe.attr("_cdata"));
  if (!(has_handles && link(torch.storage_size, "aoti_torch_get_storage_size") &&
        link(torch.storage_offset, "aoti_torch_get_storage_offset"))) {
    torch.storage_size = nullptr;
  }

  bool can_allocate = link(torch.empty_strided, "aoti_torch_empty_strided") &&
                      link(torch.delete_handle, "aoti_torch_delete_tensor_object");
  const auto constant = [&](const std::string& name) {
    std::int32_t (*get)();
    can_allocate &= link(get, "aoti_torch_" + name);
    return get ? get() : 0;
  };
  torch.cpu_code = constant("device_type_cpu");
  for (const auto& [dtype, name] : {std::pair{Dtype::float32, "float32"},
                                    {Dtype::float64, "float64"},
                                    {Dtype::bfloat16, "bfloat16"},
                                    {Dtype::float16, "float16"}}) {
    torch.dtypes[dtype] = {keep(module.attr(name)), constant(std::string("dtype_") + name)};
  }
  // THPVariable_Wrap(const at::TensorBase&) is outside the stable interface. Its mangled name holds
  // its signature, so if it changes it is not found. The second name is Windows'.
  can_allocate &= link(torch.wrap, "_Z16THPVariable_WrapRKN2at10TensorBaseE") ||
                  link(torch.wrap, "?THPVariable_Wrap@@YAPEAU_object@@AEBVTensorBase@at@@@Z");
  if (!can_allocate) torch.wrap = nullptr;
}

Tensor Tensor::of(PyObject* object) {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if (type != torch.tensor_type.ptr() && type != torch.parameter_type.ptr()) return {};
  dlpack::Tensor described;
  if (torch.exchange->describe(object, &described) != 0) {
    // This runs no Python code, and refuses a tensor without plain memory with one of these errors.
    if (!PyErr_ExceptionMatches(PyExc_RuntimeError) && !PyErr_ExceptionMatches(PyExc_BufferError)) {
      throw py::error_already_set();
    }
    PyErr_Clear();
    return {};
  }
  if (described.device_type != dlpack::kCpu) return {};

  Index span = 1;  // from the first element to the last
  for (int dim = 0; dim < described.ndim; ++dim) {
    if (described.shape[dim] == 0) return {};
    span += (described.shape[dim] - 1) * described.strides[dim];
  }
  const Index item_bytes = described.bits * described.lanes / 8;
  const auto [bytes, offset] = storage_of(object);
  if (const Index needed = (offset + span) * item_bytes; needed > bytes) {
    throw std::invalid_argument("a tensor's storage has been freed or is too small: it holds " +
                                std::to_string(bytes) + " bytes, and the tensor needs " +
                                std::to_string(needed));
  }
  // A ZeroTensor's storage has a size but no memory, so its address is just its offset.
  const auto address = reinterpret_cast<std::uintptr_t>(described.data) + described.byte_offset;
  if (address <= std::uintptr_t(offset * item_bytes)) return {};

  Tensor tensor;
  char* data = reinterpret_cast<char*>(address);
  static_cast<View&>(tensor) = {data,           data + span * item_bytes, dtype_of(described),
                                described.ndim, described.shape,          described.strides};
  tensor.object_ = Py_NewRef(object);
  return tensor;
}

bool Tensor::is_negated() const {
  return own(PyObject_CallOneArg(torch.is_neg.ptr(), object_)).ptr() != Py_False;
}

void Tensor::drop(PyObject* object) { Py_DECREF(object); }

Tensor Tensor::adopt(PyObject* result) {
  Tensor tensor = of(own(result).ptr());
  require(bool(tensor), "torch allocated no plain CPU tensor");
  prefer_huge_pages(tensor.data, tensor.end);
  return tensor;
}

Tensor Tensor::empty(Dtype dtype, const Index* leading, int count,
                     std::initializer_list<Index> last) {
  require(is_float(dtype), "an operand has the wrong dtype");
  if (Pool* pool = Pool::active()) {
    Index shape[Pool::kMostDims], strides[Pool::kMostDims], bytes;
    const Index elements = lay_out(leading, count, last, shape, strides);
    if (!elements || __builtin_mul_overflow(elements, itemsize(dtype), &bytes))
      throw std::bad_alloc();
    const int ndim = count + int(last.size());
    Pool::Block& block = pool->take(bytes);
    std::copy_n(shape, ndim, block.shape), std::copy_n(strides, ndim, block.strides);
    Tensor tensor({block.data, block.data + bytes, dtype, ndim, block.shape, block.strides});
    tensor.block_ = &block;
    return tensor;
  }
  if (PyObject* object = allocate_directly(dtype, leading, count, last)) return adopt(object);
  py::list shape;
  for (int dim = 0; dim < count; ++dim) shape.append(leading[dim]);
  for (const Index size : last) shape.append(size);
  const py::object like = torch.make_template(torch.dtypes.at(dtype).object, *shape);
  return adopt(PyObject_CallOneArg(torch.empty_like.ptr(), like.ptr()));
}

Tensor Tensor::empty_like() const {
  if (Pool::active() || has_default_strides(*this)) return empty(dtype, shape, ndim);
  return adopt(PyObject_CallOneArg(torch.empty_like.ptr(), object_));
}

Tensor TensorSource::operator()() const {
  return Tensor::of(own(PyObject_CallNoArgs(function)).ptr());
}

void Tensor::make_contiguous() {
  *this = adopt(PyObject_CallMethod(object_, "contiguous", nullptr));
}

}  // namespace torchnn
