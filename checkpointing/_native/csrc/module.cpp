// The extension's Python interface, which `extension.pyi` declares.
#include <ATen/EmptyTensor.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include "accesses.h"
#include "blanks.h"
#include "observer.h"
#include "products.h"
#include "repeat.h"
#include "sketch.h"
#include "walk.h"

namespace checkpointing {
namespace {

using WeakValue = c10::weak_intrusive_ptr<Value>;

void bind_record(py::module_& module) {
  py::class_<Contents>(module, "Contents", py::module_local())
      .def_readonly("position", &Contents::position)
      .def_readonly("resident", &Contents::resident)
      .def_readonly("held", &Contents::held)
      .def_readonly("working", &Contents::working)
      .def_readonly("by_site", &Contents::by_site);

  py::class_<Counts, std::shared_ptr<Counts>>(module, "Counts", py::module_local())
      .def(py::init())
      .def("count",
           [](Counts& counts, const at::Tensor& tensor) {
             counts.ledger.add(tensor.storage(),
                               counts.ledger.remove(tensor.storage(), Sites::kCopy));
           })
      .def("sweep", [](Counts& counts) { counts.ledger.sweep(); })
      .def("note_peak", &Counts::note_peak)
      .def_property_readonly("in_memory", &Counts::in_memory)
      .def_readonly("peak", &Counts::peak)
      .def_readonly("near_peak", &Counts::near_peak)
      .def_readonly("cost", &Counts::cost)
      .def_readonly("recomputed_cost", &Counts::recomputed_cost)
      .def_readwrite("due_bytes", &Counts::due_bytes)
      .def_readwrite("prepared", &Counts::prepared)
      .def_readonly("operators", &Counts::operators)
      .def_readonly("recomputed", &Counts::recomputed)
      .def_readonly("effects", &Counts::effects)
      .def_readonly("running_total", &Counts::running_total)
      .def_readonly("saved", &Counts::saved)
      .def_readonly("most_saved", &Counts::most_saved)
      .def_readonly("resident", &Counts::resident)
      .def_readwrite("largest", &Counts::largest)
      .def_readonly("storages", &Counts::storages)
      .def_readwrite("has_emptied", &Counts::has_emptied)
      .def_readwrite("due_contexts", &Counts::due_contexts)
      .def_readwrite("due_total", &Counts::due_total)
      .def_readwrite("due_position", &Counts::due_position);

  py::class_<Value, c10::intrusive_ptr<Value>>(module, "Value", py::module_local())
      .def_readonly("nbytes", &Value::nbytes)
      .def_readonly("last_read", &Value::last_read)
      .def_property_readonly("position", &Value::position)
      .def_property_readonly("why_kept", [](Value& value) { return none_if_null(value.why_kept); })
      .def_property(
          "stored", [](Value& value) { return none_if_null(value.stored); },
          [](Value& value, py::object stored) { value.stored = null_if_none(std::move(stored)); })
      .def("weak", [](const c10::intrusive_ptr<Value>& value) { return WeakValue(value); })
      .def("sever", [](Value& value) { value.operation.reset(); });

  py::class_<WeakValue>(module, "WeakValue", py::module_local())
      .def("__call__", [](const WeakValue& weak) { return weak.lock(); });

  py::class_<Replay>(module, "Replay", py::module_local())
      .def("running_totals", &Replay::running_totals)
      .def("crossing_bytes", &Replay::crossing_bytes)
      .def("positions", &Replay::positions)
      .def("sizes", &Replay::sizes)
      .def("run", &Replay::run)
      .def("restored_on_devices", &Replay::restored_on_devices);
}

// Autograd calls a hook for every save, so the hooks are bare methods, which pybind11 does not
// wrap.
template <py::object (*kHook)(Recorder&, py::handle)>
void define_hook(py::handle type, const char* name) {
  static PyMethodDef definition = {
      name,
      [](PyObject* self, PyObject* argument) -> PyObject* {
        try {
          auto* instance = reinterpret_cast<py::detail::instance*>(self);
          return kHook(*instance->get_value_and_holder().value_ptr<Recorder>(), argument)
              .release()
              .ptr();
        } catch (py::error_already_set& error) {
          error.restore();
        } catch (const std::exception&) {
          torch::translate_exception_to_python(std::current_exception());
        }
        return nullptr;
      },
      METH_O, nullptr};
  type.attr(name) = py::reinterpret_steal<py::object>(
      PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &definition));
}

py::object pack_hook(Recorder& recorder, py::handle tensor) {
  return recorder.pack(tensor, save_site(recorder));
}

template <bool kChecksVersion>
py::object unpack_hook(Recorder& recorder, py::handle packed) {
  return recorder.unpack(packed, kChecksVersion, /*is_recording=*/save_site(recorder) != nullptr);
}

struct UnobservedContext {
  std::optional<Unobserved> guard;
};

void bind_recorder(py::module_& module) {
  py::class_<UnobservedContext>(module, "UnobservedContext", py::module_local())
      .def("__enter__", [](UnobservedContext& context) { context.guard.emplace(); })
      .def("__exit__", [](UnobservedContext& context, const py::args&) { context.guard.reset(); });

  py::class_<Recorder, c10::intrusive_ptr<Recorder>> type(module, "Recorder", py::module_local());
  define_hook<pack_hook>(type, "pack");
  define_hook<unpack_hook<true>>(type, "unpack");
  define_hook<unpack_hook<false>>(type, "unpack_unchecked");
  type.def(py::init([](py::object policy, std::shared_ptr<Counts> counts, bool verify) {
        return c10::make_intrusive<Recorder>(std::move(policy), std::move(counts), verify);
      }))
      .def("start", &start_observing)
      .def("stop", &stop_observing)
      .def("close", &Recorder::close)
      .def("introduce", &Recorder::introduce)
      .def("identity", &Recorder::identity)
      .def("revive", &Recorder::revive)
      .def("cut", &Recorder::cut)
      .def("sever", &Recorder::sever)
      .def("drop", &Recorder::drop)
      .def("offload", &Recorder::offload)
      .def("keep_within", &Recorder::keep_within)
      .def("bytes_since_each",
           [](Recorder& recorder, const std::vector<int64_t>& positions) {
             return recorder.saved().bytes_since_each(positions);
           })
      .def("bytes_by_price", [](Recorder& recorder) { return recorder.saved().bytes_by_price(); })
      .def("gradients_during",
           [](Recorder& recorder, Span span) {
             return recorder.gradients().during(span.first, span.second);
           })
      .def("has_made", &Recorder::has_made)
      .def_readwrite("kept_operators", &Recorder::kept_operators)
      .def("history", &Recorder::history)
      .def("is_observing",
           [](Recorder& recorder) { return save_site(recorder) && !recorder.is_in_a_call(); })
      .def("unobserved", [](Recorder&) { return std::make_unique<UnobservedContext>(); })
      .def("value_of", &Recorder::value_of)
      .def("contents_of", &Recorder::contents_of)
      .def("set_contents", &Recorder::set_contents)
      .def("set_unknown", &Recorder::set_unknown)
      .def("disown", &Recorder::disown)
      .def("plan_replay", &Recorder::plan_replay)
      .def_property(
          "why_paused", [](Recorder& recorder) { return none_if_null(recorder.why_paused); },
          [](Recorder& recorder, py::object why) {
            recorder.why_paused = null_if_none(std::move(why));
          });
}

void bind_loop_helpers(py::module_& module) {
  py::class_<StepWalker>(module, "StepWalker", py::module_local())
      .def(py::init<uint64_t, bool>())
      .def("begin", &StepWalker::begin)
      .def("walk", &StepWalker::walk)
      .def("trace", &StepWalker::trace)
      .def("exits", &StepWalker::exits)
      .def("nodes", &StepWalker::nodes)
      .def("given", &StepWalker::given)
      .def("first", &StepWalker::first)
      .def("end_step", &StepWalker::end_step);
  module.def("node_inside", &node_inside);
  module.def("is_blank", &is_blank);
  module.def("sketch", [](const at::Tensor& tensor) -> std::optional<at::Tensor> {
    if (!can_sketch(tensor) || tensor.is_conj() || tensor.is_neg()) {
      return std::nullopt;
    }
    const HostSketch sketch = sketch_elements(tensor, tensor.sizes(), tensor.strides());
    at::Tensor numbers = at::detail::empty_cpu({std::ssize(sketch)}, c10::kDouble);
    std::ranges::copy(sketch, numbers.mutable_data_ptr<double>());
    return numbers;
  });
  py::class_<AccessObserver> type(module, "AccessObserver", py::module_local());
  type.def(py::init())
      .def("start", &AccessObserver::start)
      .def("stop", &AccessObserver::stop)
      .def_readonly("blanks", &AccessObserver::blanks)
      .def("forget", &AccessObserver::forget)
      .def("ignore", &AccessObserver::ignore)
      .def("note_result", &AccessObserver::note_result)
      .def("note", &AccessObserver::note);
  type.attr("is_neutral") = true;
}

// PyTorch's errors keep their own classes, such as `torch.OutOfMemoryError`.
void translate_error(std::exception_ptr error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(error);
  } catch (const python_error&) {
    torch::translate_exception_to_python(error);
  }
}

}  // namespace
}  // namespace checkpointing

PYBIND11_MODULE(extension, module) {
  using namespace checkpointing;
  py::register_local_exception_translator(translate_error);
  create_packed_type();
  bind_record(module);
  bind_recorder(module);
  bind_loop_helpers(module);
  module.attr("NAME") = "native";
  module.def("repeat", &repeat);
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("mm", &mm, py::arg(), py::arg(), py::arg("out"), without_gil);
  module.def("addmm", &addmm, py::arg(), py::arg(), py::arg(), py::arg("alpha") = 1,
             py::arg("beta") = 1, py::arg("out"), without_gil);
  module.def("has_callbacks", &has_callbacks);
  module.def("is_pool_installed", &is_pool_installed);
}
