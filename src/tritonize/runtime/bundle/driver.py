"""The CUDA driver: a GPU's context, its loaded kernels, and tensor maps."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from .choice import Abilities
from .errors import BundleError
from .manifest import Json

TENSOR_MAP_BYTES = 128
ENCODE_TILED = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_void_p,  # the map
    ctypes.c_int,  # element type
    ctypes.c_uint32,  # rank
    ctypes.c_void_p,  # address
    *[ctypes.POINTER(ctypes.c_uint64)] * 2,  # shape, strides
    *[ctypes.POINTER(ctypes.c_uint32)] * 2,  # box, element strides
    *[ctypes.c_int] * 4,  # interleave, swizzle, L2 promotion, padding
)
_SHARED_WITHOUT_OPT_IN = 48 * 1024
_LARGEST_PORTABLE_CLUSTER = 8


def bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise BundleError(
            f"Running a bundle needs cuda-bindings ({error}). "
            "Install it with: pip install 'tritonize[bundle]', or pip install cuda-bindings"
        ) from None
    return driver


def checked(doing: str, result: tuple) -> Any:
    """What a driver call returned after its status."""
    status, *values = result
    if status:
        raise BundleError(f"The CUDA driver failed to {doing}: {status.name}.")
    return values[0] if values else None


def current_device() -> torch.device:
    if torch.version.cuda is None or not torch.cuda.is_available():
        raise BundleError("A bundle runs on an NVIDIA GPU, and PyTorch finds none.")
    return torch.device("cuda", torch.cuda.current_device())


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None


def stream_reader() -> Callable[[int], int]:
    """Gives the handle of a device's current stream. The public way takes microseconds."""
    private = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return private or (lambda index: torch.cuda.current_stream(index).cuda_stream)


class Gpu:
    """One device, in the primary context that PyTorch also uses."""

    def __init__(self, index: int) -> None:
        self.cuda = cuda = bindings()
        self.index = index
        self.stream_of = stream_reader()
        checked("start", cuda.cuInit(0))
        device = checked("find the GPU", cuda.cuDeviceGet(index))
        self._context = checked("open the GPU", cuda.cuDevicePrimaryCtxRetain(device))
        self._address = int(self._context)
        # Never unloaded: a CUDA graph may hold a kernel for longer than its bundle lives.
        self._functions: dict[bytes, Any] = {}

        def attribute(name: str) -> int:
            which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return checked("describe the GPU", cuda.cuDeviceGetAttribute(which, device))

        name = checked("name the GPU", cuda.cuDeviceGetName(256, device))
        self.abilities = Abilities(
            name.split(b"\0")[0].decode(errors="replace"),
            10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            checked("give its version", cuda.cuDriverGetVersion()),
        )

    def enter(self) -> bool:
        """Make the context current. If it was not, this is true, and `leave` must follow."""
        status, context = self.cuda.cuCtxGetCurrent()
        if not status and int(context) == self._address:
            return False
        checked("switch to the GPU", self.cuda.cuCtxPushCurrent(self._context))
        return True

    def leave(self) -> None:
        checked("switch back from the GPU", self.cuda.cuCtxPopCurrent())

    def launcher(
        self, kernel: Json, image: bytes, grid: list[int], parameters: int
    ) -> Callable[[int], tuple]:
        """Load a kernel. The result launches it on a stream, with the array at `parameters`."""
        cuda, function = self.cuda, self._function(kernel, image)
        x, y, z = grid[0] * kernel["cluster"], grid[1], grid[2]
        threads, shared = kernel["threads"], kernel["shared_bytes"]
        attributes = self._attributes(kernel)
        if not attributes:
            launch = cuda.cuLaunchKernel
            return lambda stream: launch(
                function, x, y, z, threads, 1, 1, shared, stream, parameters, 0
            )
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = x, y, z
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared
        config.attrs, config.numAttrs = attributes, len(attributes)

        def launch_with_attributes(stream: int) -> tuple:
            config.hStream = cuda.CUstream(stream)
            return cuda.cuLaunchKernelEx(config, function, parameters, 0)

        return launch_with_attributes

    def _function(self, kernel: Json, image: bytes) -> Any:
        if image in self._functions:
            return self._functions[image]
        cuda, doing = self.cuda, f"load {kernel['file']}"
        module = checked(doing, cuda.cuModuleLoadData(image + b"\0"))  # PTX is a C string
        function = checked(doing, cuda.cuModuleGetFunction(module, kernel["name"].encode()))

        def allow(name: str, value: int) -> None:
            which = getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
            checked(doing, cuda.cuFuncSetAttribute(function, which, value))

        if kernel["shared_bytes"]:  # static shared memory counts towards the 48 KiB too
            allow("MAX_DYNAMIC_SHARED_SIZE_BYTES", kernel["shared_bytes"])
        if kernel["shared_bytes"] > _SHARED_WITHOUT_OPT_IN:
            preference = cuda.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED
            checked(doing, cuda.cuFuncSetCacheConfig(function, preference))
        if kernel["cluster"] > _LARGEST_PORTABLE_CLUSTER:
            allow("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        self._functions[image] = function
        return function

    def _attributes(self, kernel: Json) -> list[Any]:
        cuda, attributes = self.cuda, []

        def add(name: str) -> Any:
            attribute = cuda.CUlaunchAttribute()
            attribute.id = getattr(cuda.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
            attributes.append(attribute)
            return attribute.value

        if kernel["dependent"]:
            add("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
        if kernel["cooperative"]:
            add("COOPERATIVE").cooperative = 1
        if kernel["cluster"] > 1:
            cluster = add("CLUSTER_DIMENSION").clusterDim
            cluster.x, cluster.y, cluster.z = kernel["cluster"], 1, 1
            spread = cuda.CUclusterSchedulingPolicy.CU_CLUSTER_SCHEDULING_POLICY_SPREAD
            add("CLUSTER_SCHEDULING_POLICY_PREFERENCE").clusterSchedulingPolicyPreference = spread
        return attributes

    def map_writer(self, layout: Json, destination: int) -> Callable[[int], None]:
        """The result writes at `destination` the tensor map for memory at a given address."""
        # The bindings' own wrapper would encode into memory that is not aligned as CUDA demands.
        doing, cuda = "encode a tensor descriptor", self.cuda
        entry = checked(doing, cuda.cuGetProcAddress(b"cuTensorMapEncodeTiled", 12000, 0))
        encode = ENCODE_TILED(int(entry))
        shape, steps = layout["shape"], layout["byte_strides"]
        element, rank = layout["element_type"], len(shape)
        rest = (
            (ctypes.c_uint64 * rank)(*shape),
            (ctypes.c_uint64 * rank)(*steps[1:], shape[-1] * steps[-1]),  # the innermost is implied
            (ctypes.c_uint32 * rank)(*layout["box"]),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            layout["swizzle"],
            int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(layout["nan_padding"]),
        )
        # Drivers up to 13.1 set a bit that is wrong for small tensors. Triton clears it too.
        reach = sum((size - 1) * step for size, step in zip(shape, steps, strict=True)) + 1
        mend = self.abilities.driver <= 13010 and reach < 128 * 1024

        @functools.lru_cache(maxsize=1)  # the same address as last time needs no new map
        def write(address: int) -> None:
            if status := encode(destination, element, rank, address, *rest):
                checked(doing, (cuda.CUresult(status),))
            if mend:
                ctypes.c_uint64.from_address(destination + 8).value &= ~(1 << 21)

        return write


open_gpu = functools.cache(Gpu)
