// What all bound classes share, and the classes that pybind11 makes. See also native.h.
#pragma once

#include "bindings/convert.h"

namespace spmd::python {

// The Python type of each bound class.
template <class T>
inline PyTypeObject* type_object = nullptr;

// Whether T is bound as a NativeClass. Specialise it right after T's definition.
template <class T>
inline constexpr bool kIsNative = false;
template <class T>
concept Native = kIsNative<T>;

// Sets Python's error from the C++ exception in flight, as pybind11 would.
void RaiseCurrentException();

// Runs the body of a function that CPython calls directly. If it throws, the result is `failure`.
template <class Result, class Body>
Result Guarded(Result failure, const Body& body) {
  try {
    return body();
#ifdef __GLIBCXX__
  } catch (abi::__forced_unwind&) {  // A daemon thread ends this way when Python exits.
    throw;
#endif
  } catch (...) {
    RaiseCurrentException();
    return failure;
  }
}

// Makes pickle and copy raise. Otherwise pickle's oldest protocols would end the process.
void RefusePickling(py::handle type, const char* name);

// Allocates an instance of a pybind11 class and runs its __init__ at once. pybind11 would let an
// instance that only __new__ has made be used, with no C++ object in it.
PyObject* NewInitialized(PyTypeObject* bound, PyTypeObject* type, PyObject* args,
                         PyObject* keywords);

// A class whose instances are always initialised, and cannot be pickled until DefPickling says how.
template <class T, class... Options>
py::class_<T, Options...> PrivateClass(py::module_& module, const char* name,
                                       const char* doc = "") {
  const py::custom_type_setup set_new([](PyHeapTypeObject* heap_type) {
    heap_type->ht_type.tp_new = [](PyTypeObject* type, PyObject* args, PyObject* keywords) {
      return NewInitialized(type_object<T>, type, args, keywords);
    };
  });
  py::class_<T, Options...> cls(module, name, doc, set_new);
  type_object<T> = reinterpret_cast<PyTypeObject*>(cls.ptr());
  RefusePickling(cls, name);
  return cls;
}

// The same, for a class that users see as `spmd.Name`.
template <class T>
py::class_<T> PublicClass(py::module_& module, const char* name, const char* doc) {
  py::class_<T> cls = PrivateClass<T>(module, name, doc);
  cls.attr("__module__") = "spmd";
  return cls;
}

// The C++ value inside `object`, or null if that is not a T or of a subclass.
template <class T>
  requires(!Native<T>)
T* As(py::handle object) {
  return PyObject_TypeCheck(object.ptr(), type_object<T>) ? &object.cast<T&>() : nullptr;
}

template <class T>
py::handle TypeObject() {
  return reinterpret_cast<PyObject*>(type_object<T>);
}

// Defines `method(self, argument)`, or `method(self)` if `param` is null.
template <class Class, class Body>
void DefMethod(Class& cls, const char* method, const char* param, Body body, const char* doc = "") {
  using Self = typename Class::type;
  cls.def(
      method,
      [=](Self& self, const py::args& args, const py::kwargs& kwargs) {
        if constexpr (std::is_invocable_v<Body, Self&>) {
          UnpackInto(method, {}, 0, args, kwargs, nullptr);
          return body(self);
        } else {
          return body(self, Unpack(method, {param}, 1, args, kwargs)[0]);
        }
      },
      doc);
}

// `reduce(self)` gives the function that makes an equal object, and its arguments.
template <class Class, class Reduce>
void DefPickling(Class& cls, Reduce reduce) {
  py::delattr(cls, "__reduce__");
  cls.def("__reduce__", reduce);
}

}  // namespace spmd::python
