// The kernels as a Python module. Tensors arrive as addresses, so nothing here links against torch.
#pragma once

#include <Python.h>

#include <exception>
#include <tuple>

#include "choose.h"
#include "layer.h"

inline Pool* open_pool(int64_t threads) { return new Pool(threads); }
inline void close_pool(Pool* pool) { delete pool; }

inline int64_t runs_avx2() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // all of these have F16C too
#else
  return false;
#endif
}

inline int64_t runs_avx512() {
#ifdef __x86_64__
  return runs_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#else
  return false;
#endif
}

inline int64_t runs_neon() {
#ifdef __aarch64__
  return true;
#else
  return false;
#endif
}

// An integer is an address. Anything else is a contiguous buffer, which the caller keeps alive.
inline void* address_of(PyObject* object) {
  if (PyErr_Occurred()) return nullptr;
  if (PyLong_Check(object)) return PyLong_AsVoidPtr(object);
  Py_buffer view;
  if (PyObject_GetBuffer(object, &view, PyBUF_SIMPLE) != 0) return nullptr;
  void* address = view.buf;
  PyBuffer_Release(&view);
  return address;
}

template <class Type>
Type from_python(PyObject* object) {
  if constexpr (std::is_pointer_v<Type>) return static_cast<Type>(address_of(object));
  else if constexpr (std::is_floating_point_v<Type>) return PyFloat_AsDouble(object);
  else return PyLong_AsLongLong(object);
}

struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

// Converts the arguments as the function's signature says. Its result, if any, comes back as an integer.
template <class Result, class... Parameters>
PyObject* call(Result (*function)(Parameters...), PyObject* const* objects, Py_ssize_t count) {
  if (count != sizeof...(Parameters))
    return PyErr_Format(PyExc_TypeError, "expected %zu arguments, got %zd", sizeof...(Parameters), count);
  [[maybe_unused]] const auto next = [&] { return *objects++; };
  const std::tuple<Parameters...> arguments{from_python<Parameters>(next())...};  // braces evaluate left to right
  if (PyErr_Occurred()) return nullptr;
  long long result = 0;
  try {
    WithoutGil released;
    if constexpr (std::is_void_v<Result>) std::apply(function, arguments);
    else result = (long long)std::apply(function, arguments);
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_OSError, "%s", error.what());
  }
  return PyLong_FromLongLong(result);
}

template <auto Function>
PyObject* wrapped(PyObject*, PyObject* const* objects, Py_ssize_t count) {
  return call(Function, objects, count);
}

#define EXPORT(function) {#function, (PyCFunction)(void (*)())wrapped<function>, METH_FASTCALL, nullptr}

PyMODINIT_FUNC MODULE_INIT() {
  static PyMethodDef functions[] = {
      EXPORT(runs_avx2), EXPORT(runs_avx512),  EXPORT(runs_neon),    EXPORT(open_pool),        EXPORT(close_pool),
      EXPORT(embed),     EXPORT(linear),       EXPORT(gated_linear), EXPORT(rotate_and_cache), EXPORT(attend),
      EXPORT(choose),    EXPORT(add_rms_norm), EXPORT(run_layers),   {},
  };
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, MODULE_NAME, nullptr, -1, functions};
  return PyModule_Create(&definition);
}
