"""A seccomp filter for what namespaces leave open.

A network namespace does not cover sockets in the file system, such as Docker's, D-Bus's or tmux's,
and a read-only mount does not stop `connect`. Any of those would run a command outside.
"""

import errno
import platform
import struct

# For each machine: its AUDIT_ARCH, and the numbers of connect, add_key, request_key, keyctl and
# io_uring_setup. The kernel's key rings hold secrets, and a ring can connect too.
_REFUSED = {
    "x86_64": (0xC000003E, (42, 248, 249, 250, 425)),
    "aarch64": (0xC00000B7, (203, 217, 218, 219, 425)),
}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER_AT, _ARCHITECTURE_AT = 0, 4
_X32_CALLS = 0x40000000
_ALLOW = 0x7FFF0000
# CUDA looks for the socket of an MPS server, and goes on without one if it is told this.
_REFUSE = 0x00050000 | errno.ENOENT


def compiled_filter() -> bytes:
    """Classic BPF, as `bwrap --seccomp` reads it. Empty on a machine that is not listed."""
    if platform.machine() not in _REFUSED:
        return b""
    architecture, calls = _REFUSED[platform.machine()]
    tests = [(_IF_AT_LEAST, _X32_CALLS), *((_IF_EQUAL, call) for call in calls)]
    # Each row: the operation, how many rows to skip if true and if false, and the operand.
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE_AT),
        (_IF_EQUAL, 0, len(tests) + 2, architecture),
        (_LOAD, 0, 0, _NUMBER_AT),
        *((test, len(tests) - index, 0, value) for index, (test, value) in enumerate(tests)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _REFUSE),
    ]
    return b"".join(struct.pack("=HBBI", *row) for row in program)
