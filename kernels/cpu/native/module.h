// The kernels as a Python module. Tensors arrive as addresses, so nothing here links against torch.
#pragma once

#include <Python.h>

#include <exception>
#include <tuple>

#include "base/processor.h"
#include "encoders/encoder_layer.h"
#include "layer.h"
#include "rows/choose.h"

inline Pool* open_pool(int64_t threads) { return new Pool(threads); }
inline void close_pool(Pool* pool) { delete pool; }

// Calls `check` about every `seconds`, and stops the pool's job if that raises.
inline Pool::Watch watch_with(Pool* pool, PyObject* check, double seconds) {
  return Pool::Watch(pool, seconds, [=] {
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject* result = PyObject_CallNoArgs(check);
    Py_XDECREF(result);
    PyGILState_Release(state);
    return !result;
  });
}

inline void run_layers_watched(Pool* pool, float* hidden, const LayerCache* caches, const Layer* layers,
                               const Batch* batches, int64_t* next, int64_t end, PyObject* check, double seconds) {
  const Pool::Watch watch = watch_with(pool, check, seconds);
  run_layers(pool, hidden, caches, layers, batches, next, end);
}

inline void run_encoder_watched(Pool* pool, float* hidden, const EncoderLayer* layers, const int64_t* row_starts,
                                int64_t inputs, int64_t* next, int64_t end, PyObject* check, double seconds) {
  const Pool::Watch watch = watch_with(pool, check, seconds);
  run_encoder(pool, hidden, layers, row_starts, inputs, next, end);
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
  if constexpr (std::is_same_v<Type, PyObject*>) return object;
  else if constexpr (std::is_pointer_v<Type>) return static_cast<Type>(address_of(object));
  else if constexpr (std::is_floating_point_v<Type>) return PyFloat_AsDouble(object);
  else return Type(PyLong_AsLongLong(object));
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
  } catch (const Interrupted&) {
    return nullptr;  // with the exception that interrupted it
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

// setup.py defines MODULE as the build's name.
#define QUOTE(name) #name
#define NAME_OF(module) QUOTE(module)
#define JOIN(prefix, name) prefix##name
#define INIT_OF(module) JOIN(PyInit_, module)

PyMODINIT_FUNC INIT_OF(MODULE)() {
  static PyMethodDef functions[] = {
      EXPORT(features),         EXPORT(open_pool),  EXPORT(close_pool),  EXPORT(embed),
      EXPORT(linear),           EXPORT(apply_lora), EXPORT(apply_gate),  EXPORT(linear_by_head),
      EXPORT(add_rms_norm),     EXPORT(route),      EXPORT(mix_experts), EXPORT(choose),
      EXPORT(rotate_and_cache), EXPORT(attend),     EXPORT(gated_delta), EXPORT(run_layers_watched),
      EXPORT(activated_linear), EXPORT(layer_norm), EXPORT(attend_fully), EXPORT(run_encoder_watched),
      {},
  };
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, NAME_OF(MODULE), nullptr, -1, functions};
  return PyModule_Create(&definition);
}
