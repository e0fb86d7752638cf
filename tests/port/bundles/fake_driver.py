"""A CUDA driver that decodes each launch's raw parameters, and runs it in Triton's interpreter.

It knows nothing of manifests: it learns what a launch should look like from the launcher itself.
"""

import ctypes
from types import SimpleNamespace

import torch
from cuda.bindings import driver as cuda
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonize.launches.record import record_launches
from tritonize.problem.devices import cuda_redirected
from tritonize.problem.tensors import copied, tensors_in
from tritonize.runtime.bundle import driver

OK = cuda.CUresult.CUDA_SUCCESS
CONTEXT = 0xC0


class FakeDriver:
    def __init__(self, monkeypatch):
        self.arch, self.shared, self.version = 90, 227 * 1024, 13000
        self.stream, self.contexts, self.status = 0, [CONTEXT], OK
        self.images, self.launches, self.allowed, self.maps = [], [], {}, []
        self.expected, self.memory = [], []
        self._encoder = driver.ENCODE_TILED(self._encode)
        answers = {
            "cuInit": lambda flags: (OK,),
            "cuDeviceGet": lambda index: (OK, cuda.CUdevice(index)),
            "cuDeviceGetName": lambda size, device: (OK, b"Fake GPU\0   "),
            "cuDriverGetVersion": lambda: (OK, self.version),
            "cuDevicePrimaryCtxRetain": lambda device: (OK, cuda.CUcontext(CONTEXT)),
            "cuCtxGetCurrent": lambda: (OK, cuda.CUcontext(self.contexts[-1])),
            "cuCtxPushCurrent": lambda context: (OK, self.contexts.append(int(context))),
            "cuCtxPopCurrent": lambda: (OK, self.contexts.pop()),
            "cuModuleGetFunction": lambda module, name: (OK, (module, name)),
            "cuFuncSetCacheConfig": lambda function, preference: (OK,),
            "cuFuncSetAttribute": lambda f, which, n: (OK, self.allowed.update({which.name: n})),
        }
        answers |= {name: getattr(self, name) for name in dir(self) if name.startswith("cu")}
        for name, answer in answers.items():
            monkeypatch.setattr(cuda, name, answer)
        monkeypatch.setattr(driver, "open_gpu", self._open)
        monkeypatch.setattr(driver, "is_gpu", lambda device: device.type == "cpu")
        monkeypatch.setattr(driver, "current_device", lambda: torch.device("cpu"))
        monkeypatch.setattr(driver, "stream_reader", lambda: lambda index: self.stream)
        self._gpus, allocate = {}, torch.empty_strided

        def remembered(*args, **options):
            self.memory.append(allocate(*args, **options))
            return self.memory[-1]

        monkeypatch.setattr(torch, "empty_strided", remembered)

    def _open(self, index):
        key = (self.arch, self.shared, self.version)
        if key not in self._gpus:
            self._gpus[key] = driver.Gpu(0)
        return self._gpus[key]

    def expect(self, launcher, *args):
        """Run in the interpreter the launches that follow, which must be those of this call."""
        self.memory += tensors_in([launcher, args])
        with cuda_redirected("cpu"), torch.no_grad():
            self.expected += record_launches(lambda: launcher(*copied(args, "cpu")))

    def cuDeviceGetAttribute(self, which, device):
        answers = {"MAJOR": self.arch // 10, "MINOR": self.arch % 10, "OPTIN": self.shared}
        return OK, answers[which.name.rpartition("_")[2]]

    def cuModuleLoadData(self, image):
        assert self.contexts[-1] == CONTEXT and image.endswith(b"\0")
        self.images.append(image)
        return OK, len(self.images) - 1

    def cuGetProcAddress(self, name, version, flags):
        assert name == b"cuTensorMapEncodeTiled"
        return OK, ctypes.cast(self._encoder, ctypes.c_void_p).value, 0

    def _encode(self, place, element, rank, address, shape, strides, box, *rest):
        ctypes.c_uint64.from_address(place).value = len(self.maps)
        element = cuda.CUtensorMapDataType(element)
        self.maps.append((element, address, shape[:rank], strides[: rank - 1], box[:rank]))
        return 0

    def cuLaunchKernel(self, function, x, y, z, threads, ty, tz, shared, stream, table, extra):
        assert (ty, tz, extra, self.contexts[-1]) == (1, 1, 0, CONTEXT)
        module, name = function
        assert name in self.images[module]
        assert shared <= self.allowed.get("CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES", 49152)
        seen = SimpleNamespace(grid=(x, y, z), threads=threads, stream=stream, table=table)
        seen.image, seen.shared = self.images[module], shared
        self.launches.append(seen)
        if self.expected:
            launch, slots = self.expected.pop(0), self._slots(table)
            assert (launch.name.encode(), launch.grid) == (name, (x, y, z))
            assert threads == 32 * launch.options.get("num_warps", 4)
            hints = launch.kernel.fn.__annotations__
            arguments = {
                key: self._decoded(value, str(hints.get(key)), slots)
                for key, value in launch.arguments.items()
            }
            seen.scratch, profiling = (_read(ctypes.c_uint64, slots) for _ in range(2))
            assert profiling == 0
            launch.kernel[x, y, z](**arguments)
        return (self.status,)

    def cuLaunchKernelEx(self, config, function, table, extra):
        attributes = {each.id.name: each.value for each in config.attrs[: config.numAttrs]}
        grid = (config.gridDimX, config.gridDimY, config.gridDimZ)
        stream = int(config.hStream)
        self.launches.append(SimpleNamespace(grid=grid, stream=stream, attributes=attributes))
        return (OK,)

    def words(self, launch, count):
        slots = self._slots(launch.table)
        return [_read(ctypes.c_uint64, slots) for _ in range(count)]

    def _slots(self, table):
        while True:
            yield ctypes.c_void_p.from_address(table).value
            table += 8

    def _decoded(self, like, hint, slots):
        if "constexpr" in hint or like is None or (type(like) is int and like == 1):
            return like
        if isinstance(like, tuple):
            return tuple(self._decoded(part, "", slots) for part in like)
        if isinstance(like, TensorDescriptor):
            return self._descriptor(like, slots)
        if isinstance(like, torch.Tensor):
            return self._tensor(_read(ctypes.c_uint64, slots), like)
        if isinstance(like, float):
            return _read(ctypes.c_double if "64" in hint else ctypes.c_float, slots)
        if isinstance(like, bool):
            return _read(ctypes.c_bool, slots)
        return _read(ctypes.c_int32 if abs(like) < 2**31 else ctypes.c_int64, slots)

    def _descriptor(self, like, slots):
        def numbers(kind):
            return [_read(kind, slots) for _ in like.shape]

        if self.arch >= 90:
            place = next(slots)
            assert place % 64 == 0
            _, address, shape, steps, box = self.maps[ctypes.c_uint64.from_address(place).value]
            strides = [step // like.base.element_size() for step in steps[::-1]] + [1]
            shape, box = shape[::-1], box[::-1]
        else:
            address, box = _read(ctypes.c_uint64, slots), like.block_shape
            shape, strides = numbers(ctypes.c_int64), numbers(ctypes.c_int64)
            flags = 1 + hasattr(like, "round_f32_to_tf32")
            assert not any(_read(ctypes.c_bool, slots) for _ in range(flags))
        assert (numbers(ctypes.c_int32), numbers(ctypes.c_int64)) == (shape, strides)
        return TensorDescriptor(self._tensor(address, like.base), shape, strides, box)

    def _tensor(self, address, like):
        for storage in (tensor.untyped_storage() for tensor in self.memory):
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                start = (address - storage.data_ptr()) // like.element_size()
                return like.new_empty(0).set_(storage, start, like.shape, like.stride())
        raise AssertionError(f"{address:#x} points into no tensor")


def _read(kind, slots):
    return kind.from_address(next(slots)).value
