#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "kernels/kernels.h"
#include "nccl/communicator.h"
#include "pulse.h"

namespace py = pybind11;
using namespace ntp;
using NoGil = py::call_guard<py::gil_scoped_release>;

static void register_kernels(py::module_& module) {
  py::enum_<DType>(module, "DType")
      .value("float32", DType::kFloat32)
      .value("bfloat16", DType::kBFloat16);
  py::class_<CombineTable>(module, "CombineTable")
      .def(py::init<const std::vector<Move>&>())
      .def_readonly("words", &CombineTable::words)
      .def_readonly("segments", &CombineTable::segments)
      .def_readonly("tiles", &CombineTable::tiles)
      .def_readonly("dst_extent", &CombineTable::dst_extent)
      .def_readonly("src_extent", &CombineTable::src_extent);
  py::class_<RepackTable>(module, "RepackTable")
      .def(py::init<std::vector<Move>>())
      .def_readonly("words", &RepackTable::words)
      .def_readonly("tiles", &RepackTable::tiles)
      .def_readonly("extent", &RepackTable::extent);
  py::class_<CombineArgs>(module, "CombineArgs")
      .def(py::init<uintptr_t, int64_t, int64_t, uintptr_t, DType, uintptr_t, DType, bool,
                    uintptr_t>());
  py::class_<RepackArgs>(module, "RepackArgs")
      .def(py::init<uintptr_t, int64_t, uintptr_t, uintptr_t>());
  module.def("combine_cpu", &combine_cpu, NoGil());
  module.def("repack_cpu", &repack_cpu, NoGil());
#ifdef NTP_CUDA_VERSION
  module.attr("cuda_version") = NTP_CUDA_VERSION;
  module.attr("cuda_architectures") = NTP_CUDA_ARCHITECTURES;
  py::class_<CudaLaunch>(module, "CudaLaunch").def(py::init<int, uintptr_t, int>());
  module.def("combine_cuda", &combine_cuda, NoGil());
  module.def("repack_cuda", &repack_cuda, NoGil());
  module.def("load_cuda_kernels", &load_cuda_kernels, NoGil());
#else
  module.attr("cuda_version") = py::none();
  module.attr("cuda_architectures") = "";
#endif
}

static void register_nccl(py::module_& module) {
  using namespace nccl;
  py::enum_<Type>(module, "NcclType")
      .value("int64", Type::kInt64)
      .value("float16", Type::kFloat16)
      .value("bfloat16", Type::kBFloat16)
      .value("float32", Type::kFloat32)
      .value("float64", Type::kFloat64);
  py::enum_<Op>(module, "NcclOp").value("sum", Op::kSum).value("max", Op::kMax);
  py::class_<Library>(module, "NcclLibrary")
      .def(py::init<const std::string&>())
      .def("version", &Library::version)
      .def("unique_id", [](const Library& library) { return py::bytes(library.unique_id()); });
  py::class_<Communicator>(module, "NcclCommunicator")
      .def(py::init(
          [](const Library& library, const std::string& id, int rank, int size, double timeout) {
            const py::gil_scoped_release no_gil;
            return std::make_unique<Communicator>(library, id, rank, size, timeout);
          }))
      .def("connect", &Communicator::connect, NoGil())
      .def("all_reduce", &Communicator::all_reduce, NoGil())
      .def("all_gather", &Communicator::all_gather, NoGil())
      .def("reduce_scatter", &Communicator::reduce_scatter, NoGil())
      .def("exchange", &Communicator::exchange, NoGil())
      .def("check", &Communicator::check, NoGil())
      .def_static("abort", &Communicator::abort, NoGil());
}

PYBIND11_MODULE(_C, module) {
  register_kernels(module);
  register_nccl(module);
  module.def("start_pulse", &start_pulse);
}
