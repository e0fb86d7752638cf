"""A script that launches one tiny kernel through the CUDA driver, for profilers to watch.

It needs only the standard library, so it starts at once, and works where torch is broken.
"""

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

RAN = "tritonize: the kernel ran"

PTX = b"""
.version 6.3
.target sm_75
.address_size 64
.visible .entry tritonize_trial(.param .u64 pointer)
{
    .reg .b64 %address;
    .reg .b32 %value;
    ld.param.u64 %address, [pointer];
    cvta.to.global.u64 %address, %address;
    mov.u32 %value, 7;
    st.global.u32 [%address], %value;
    ret;
}
"""


def call(name: str, *args: object) -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    if status := getattr(cuda, name)(*args):
        text = c_char_p()
        cuda.cuGetErrorName(status, byref(text))
        raise OSError(f"{name} gave {text.value.decode() if text.value else status}")


def ask(name: str) -> int:
    answer = c_int()
    call(name, byref(answer))
    return answer.value


def launch() -> None:
    device, context, module, function = c_int(), c_void_p(), c_void_p(), c_void_p()
    memory, result = c_uint64(), c_int()
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), 0)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", byref(module), PTX)
    call("cuModuleGetFunction", byref(function), module, b"tritonize_trial")
    call("cuMemAlloc_v2", byref(memory), c_size_t(4))
    arguments = (c_void_p * 1)(ctypes.addressof(memory))
    call("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, None, arguments, None)
    call("cuMemcpyDtoH_v2", byref(result), memory, c_size_t(4))
    call("cuMemFree_v2", memory)
    call("cuDevicePrimaryCtxRelease_v2", device)  # Profilers flush their buffers here.
    if result.value != 7:
        raise OSError("the kernel did not write its result")


if __name__ == "__main__":
    try:
        launch()
    except OSError as error:
        sys.exit(f"CUDA error: {error}")
    print(RAN)
