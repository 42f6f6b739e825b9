// Shortcuts past pybind11 for the calls that frameworks make for every op. Its own dispatch, and
// its table of live instances, cost more than the inference itself.
#pragma once

#include "bindings/types.h"

namespace spmd::python {

// A call's arguments, as CPython's vectorcall passes them.
struct FastArguments {
  std::span<PyObject* const> positional;
  std::span<PyObject* const> names, values;

  py::tuple tuple() const;  // Of the positional ones.
};
using FastFunction = py::object (*)(PyObject* self, const FastArguments& arguments);

// Sets Python's error from the C++ exception in flight, as pybind11 would.
void RaiseCurrentException();

template <FastFunction kFunction>
PyObject* FastEntry(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  const size_t keywords = names ? PyTuple_GET_SIZE(names) : 0;
  try {
    return kFunction(self, {{args, static_cast<size_t>(count)},
                            {names ? PySequence_Fast_ITEMS(names) : nullptr, keywords},
                            {args + count, keywords}})
        .release()
        .ptr();
#ifdef __GLIBCXX__
  } catch (abi::__forced_unwind&) {  // A daemon thread ends this way when Python exits.
    throw;
#endif
  } catch (...) {
    RaiseCurrentException();
    return nullptr;
  }
}

// Defines a method of a class, or a function of a module, which pickle can then refer to by name.
template <FastFunction kFunction>
void DefFast(py::handle scope, const char* name, const char* doc) {
  static PyMethodDef method = {
      name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(&FastEntry<kFunction>)),
      METH_FASTCALL | METH_KEYWORDS, doc};
  PyObject* function =
      PyType_Check(scope.ptr())
          ? PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(scope.ptr()), &method)
          : PyCFunction_NewEx(&method, scope.ptr(), scope.attr("__name__").ptr());
  if (!function) throw py::error_already_set();
  scope.attr(name) = py::reinterpret_steal<py::object>(function);
}

// Instances of a bound class that stay out of pybind11's table. That table serves only to find the
// Python object of a C++ pointer, which nothing asks of these.
template <class T>
class Instances {
 public:
  template <class... Args>
  static py::object Make(Args&&... args) {
    static PyTypeObject* const type = Prepare();
    if (spare_count_ > 0) {
      PyObject* object = spares_[spare_count_ - 1];
      new (ValueOf(object)) T{std::forward<Args>(args)...};
      --spare_count_;
      return py::reinterpret_steal<py::object>(PyObject_Init(object, type));
    }
    std::unique_ptr<T> value(new T{std::forward<Args>(args)...});
    PyObject* object = type->tp_alloc(type, 0);
    if (!object) throw py::error_already_set();
    auto* instance = reinterpret_cast<py::detail::instance*>(object);
    instance->owned = instance->simple_layout = instance->simple_holder_constructed = true;
    instance->simple_value_holder[0] = value.get();
    new (&instance->simple_value_holder[1]) std::unique_ptr<T>(std::move(value));
    return py::reinterpret_steal<py::object>(object);
  }

 private:
  static T* ValueOf(PyObject* object) {
    return static_cast<T*>(reinterpret_cast<py::detail::instance*>(object)->simple_value_holder[0]);
  }

  static PyTypeObject* Prepare() {
    usual_release_ = std::exchange(type_object<T>->tp_dealloc, &Release);
    return type_object<T>;
  }

  static void Release(PyObject* object) {
    auto* instance = reinterpret_cast<py::detail::instance*>(object);
    PyTypeObject* type = Py_TYPE(object);
    if (type->tp_dealloc != &Release || instance->simple_instance_registered ||
        !instance->simple_holder_constructed || instance->weakrefs || instance->has_patients) {
      return usual_release_(object);
    }
    ValueOf(object)->~T();
    if (spare_count_ < spares_.size()) {
      spares_[spare_count_++] = object;
    } else {
      ::operator delete(ValueOf(object));
      type->tp_free(object);
    }
    Py_DECREF(type);
  }

  static inline destructor usual_release_ = nullptr;
  // Released objects, with room for a value. The GIL guards them.
  static inline std::array<PyObject*, 16> spares_;
  static inline size_t spare_count_ = 0;
};

}  // namespace spmd::python
