// Classes made with CPython's own API: those that every rule call reads or makes, and those that
// users construct and may subclass.
//
// pybind11 looks each instance up in hash tables, which would cost more than the inference itself.
// Here the C++ value lies inside the Python object, so reading it is one comparison and one load.
// Methods are still pybind11's functions.
#pragma once

#include <functional>
#include <new>

#include "bindings/classes.h"

namespace spmd::python {

// What every instance starts with. Its value follows.
struct NativeObject {
  PyObject base;
  void* value;  // Null until __init__ has run.
  PyObject* weak_references;
  // A view has no value of its own: it points at a member of its owner's, and keeps that alive.
  NativeObject* owner;
  NativeObject* view;  // The live view of this object's member, if any. It is not kept alive.

  static NativeObject* Of(py::handle object) {
    return reinterpret_cast<NativeObject*>(object.ptr());
  }
  void* storage() { return this + 1; }
};

// The parts that do not depend on the value's type.
py::object NewNativeType(py::module_& module, const char* name, const char* doc, size_t value_size,
                         destructor deallocate, initproc initialize);
py::object NewNativeObject(PyTypeObject* type);
py::object NewNativeView(PyTypeObject* type, py::handle owner, void* member);
void DeleteNativeObject(PyObject* object, void (*destroy)(void* value));
[[noreturn]] void FailUninitialized();

// The C++ value inside `object`, or null if that is not a T or of a subclass.
template <Native T>
T* As(py::handle object) {
  PyTypeObject* const type = Py_TYPE(object.ptr());
  if (type != type_object<T>) {
    // Only a heap type can be a subclass, which rules out Python's own types at once.
    const bool is_heap_type = PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE);
    if (!is_heap_type || !PyType_IsSubtype(type, type_object<T>)) return nullptr;
  }
  void* const value = NativeObject::Of(object)->value;
  if (!value) FailUninitialized();
  return static_cast<T*>(value);
}

// The same for a method's `self`, which a call through the class may give wrongly.
template <Native T>
T& Self(py::handle object) {
  if (T* value = As<T>(object)) return *value;
  FailType("self", Cat("a ", type_object<T>->tp_name), object);
}

// The memory of a few dead instances of exactly T's class, with no value, view or weak reference.
// Reusing it spares a rule call the allocator. The GIL guards it.
struct SpareObjects {
  std::array<PyObject*, 16> objects;
  size_t count;
};
template <Native T>
inline SpareObjects spare_objects;

template <Native T, class... Args>
py::object Make(Args&&... args) {
  SpareObjects& spares = spare_objects<T>;
  py::object made = spares.count == 0 ? NewNativeObject(type_object<T>)
                                      : py::reinterpret_steal<py::object>(PyObject_Init(
                                            spares.objects[--spares.count], type_object<T>));
  NativeObject* const object = NativeObject::Of(made);
  object->value = new (object->storage()) T{std::forward<Args>(args)...};
  return made;
}

// An object through which a member of `owner`'s value is read and changed in place. A class may
// offer only one of its members so.
template <Native T>
py::object MakeView(py::handle owner, T& member) {
  return NewNativeView(type_object<T>, owner, &member);
}

// Defines a class that users see as `spmd.Name`, with the same calls as `py::class_`. A method is a
// function whose first parameter is a reference to T.
template <Native T>
class NativeClass : public py::object {
  static_assert(alignof(T) <= alignof(NativeObject));

 public:
  using type = T;
  using Constructor = T (*)(const py::args&, const py::kwargs&);

  // With no constructor, only C++ makes instances.
  NativeClass(py::module_& module, const char* name, const char* doc,
              Constructor constructor = nullptr)
      : py::object(NewNativeType(module, name, doc, sizeof(T), &Deallocate, &Initialize)) {
    type_object<T> = reinterpret_cast<PyTypeObject*>(ptr());
    constructor_ = constructor;
  }

  template <class Function>
  NativeClass& def(const char* name, Function function, const char* doc = "") {
    attr(name) = py::cpp_function(WithSelf(function), py::name(name), py::is_method(*this), doc);
    return *this;
  }
  template <class Getter>
  NativeClass& def_property_readonly(const char* name, Getter get) {
    attr(name) = py::handle(kProperty)(py::cpp_function(WithSelf(get)));
    return *this;
  }
  template <class Getter, class Setter>
  NativeClass& def_property(const char* name, Getter get, Setter set) {
    attr(name) =
        py::handle(kProperty)(py::cpp_function(WithSelf(get)), py::cpp_function(WithSelf(set)));
    return *this;
  }

 private:
  // The function with a Python object for its first parameter. std::function only lends its
  // deduction guide, to name the others.
  template <class Function>
  static auto WithSelf(Function function) {
    return WithSelf(function, static_cast<decltype(std::function(function))*>(nullptr));
  }
  template <class Function, class Result, class First, class... Others>
  static auto WithSelf(Function function, std::function<Result(First, Others...)>*) {
    return [function](py::handle self, Others... others) -> Result {
      if constexpr (std::is_same_v<First, py::handle>) {
        Self<T>(self);
        return function(self, std::forward<Others>(others)...);
      } else {
        return function(Self<T>(self), std::forward<Others>(others)...);
      }
    };
  }

  static int Initialize(PyObject* self, PyObject* args, PyObject* keywords) {
    return Guarded(-1, [&] {
      if (!constructor_) Fail<TypeError>(Py_TYPE(self)->tp_name, ": No constructor defined!");
      // A second call changes nothing, since a view or a running method may point into the value.
      NativeObject* const object = NativeObject::Of(self);
      if (object->value) return 0;
      T value =
          constructor_(py::reinterpret_borrow<py::args>(args),
                       keywords ? py::reinterpret_borrow<py::kwargs>(keywords) : py::kwargs());
      // Reading the arguments may have run Python code, and so another __init__.
      if (!object->value) object->value = new (object->storage()) T(std::move(value));
      return 0;
    });
  }

  static void Destroy(void* value) { static_cast<T*>(value)->~T(); }

  static void Deallocate(PyObject* self) {
    NativeObject* const object = NativeObject::Of(self);
    const bool is_plain = Py_TYPE(self) == type_object<T> && object->value == object->storage() &&
                          !object->weak_references;
    if (!is_plain) return DeleteNativeObject(self, &Destroy);
    // Destroying the value may run Python code, which may take or add spares.
    Destroy(object->storage());
    object->value = nullptr;
    SpareObjects& spares = spare_objects<T>;
    if (spares.count == spares.objects.size()) return DeleteNativeObject(self, &Destroy);
    spares.objects[spares.count++] = self;
    Py_DECREF(type_object<T>);
  }

  static inline PyObject* const kProperty = reinterpret_cast<PyObject*>(&PyProperty_Type);
  static inline Constructor constructor_ = nullptr;
};

}  // namespace spmd::python

// Lets pybind11's functions take and return these classes, by value. This is the documented way to
// add a conversion, and the only use of pybind11's inner namespace. pybind11 does not know them as
// classes, so `py::isinstance<T>` is always false for them: use `As<T>`.
namespace pybind11::detail {

template <class T>
struct type_caster<T, std::enable_if_t<spmd::python::kIsNative<T>>> {
  PYBIND11_TYPE_CASTER(T, const_name("object"));

  bool load(handle source, bool) {
    const T* found = spmd::python::As<T>(source);
    if (found) value = *found;
    return found != nullptr;
  }
  static handle cast(T source, return_value_policy, handle) {
    return spmd::python::Make<T>(std::move(source)).release();
  }
};

}  // namespace pybind11::detail
