"""A small model of a host and a GPU, which writes what the profilers would."""

import json
import sqlite3
from contextlib import closing, contextmanager

from tritonize.doctor.readers import read_profile
from tritonize.doctor.timelines.examine import examine_timelines

POINTWISE = "void at::native::vectorized_elementwise_kernel<4, at::native::{}_kernel_cuda>(int)"
LOADER = "enumerate(DataLoader)#_{}DataLoaderIter.__next__"
SECRET = "hunter2-in-the-environment"


def examined(*paths):
    return examine_timelines([read_profile(path) for path in paths])


def rules(diagnosis):
    return [finding.rule for finding in diagnosis.findings]


class Program:
    def __init__(self):
        self.events, self.now, self.free, self.links = [], 1000.0, {}, 0

    def event(self, category, name, start, length, thread=1, **args):
        self.events.append(
            {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread}
            | {"ts": start, "dur": length, "args": args}
        )

    @contextmanager
    def inside(self, name, category="cpu_op", **args):
        start = self.now
        self.now += 1
        yield
        self.now += 1
        self.event(category, name, start, self.now - start, **args)

    def call(self, name, length=5):
        self.links += 1
        self.event("cuda_runtime", name, self.now, length, correlation=self.links)
        self.now += length

    def kernel(self, name, length, stream=7, after=7):
        self.call("cudaLaunchKernel")
        start = max(self.now, self.free.get(stream, 0), self.free.get(after, 0))
        self.event("kernel", name, start, length, stream, correlation=self.links, device=0)
        self.free[stream] = start + length

    def copy(self, kind, length, size, stream=7):
        start = max(self.now + 2, self.free.get(stream, 0))
        self.call("cudaMemcpyAsync", start + length - self.now if "Pageable" in kind else 5)
        args = {"correlation": self.links, "bytes": size}
        self.event("gpu_memcpy", f"Memcpy {kind}", start, length, stream, **args)
        self.free[stream] = start + length

    def sync(self):
        self.call("cudaStreamSynchronize", max(3, max(self.free.values()) - self.now))

    def item(self):
        with self.inside("aten::item"):
            self.copy("DtoH (Device -> Pinned)", 2, 4)
            self.sync()

    def load(self, length, workers="SingleProcess"):
        with self.inside(LOADER.format(workers), "user_annotation"):
            self.now += length

    def op(self, name, *operands, length=200, **args):
        """An operand is (dtype, shape), or the text of a number that the trace records."""
        tensors = [item if isinstance(item, tuple) else ("Scalar", []) for item in operands]
        args |= {
            "Input type": [dtype for dtype, _ in tensors],
            "Input Dims": [shape for _, shape in tensors],
            "Concrete Inputs": [item if isinstance(item, str) else "" for item in operands],
        }
        with self.inside(f"aten::{name}", **args):
            self.kernel(POINTWISE.format(name), length)

    def text(self):
        devices = [{"id": 0, "name": "Made-up GPU"}]
        trace = {"schemaVersion": 1, "host_name": SECRET, "deviceProperties": devices}
        return json.dumps(trace | {"traceEvents": self.events}, indent=1)

    def trace(self, folder):
        path = folder / "trace.json"
        path.write_text(self.text())
        return path

    def _of(self, *categories):
        for event in self.events:
            if event["cat"] in categories:
                start, length = round(event["ts"] * 1000), round(event["dur"] * 1000)
                yield start, length, event["name"], event["tid"], event["args"]

    def database(self, folder, *statements):
        path, process = folder / "export.sqlite", 77 << 24
        strings = {name: key for key, name in enumerate({e["name"] for e in self.events})}
        work = "start, end, globalPid, deviceId, streamId, correlationId"
        tables = {
            "StringIds(id, value)": [
                (key, name + "_v7000" * name.startswith("cuda")) for name, key in strings.items()
            ],
            "TARGET_INFO_SYSTEM_ENV(name, value)": [("TOKEN", SECRET)],
            f"CUPTI_ACTIVITY_KIND_KERNEL({work}, demangledName)": [
                (at, at + length, process, 0, lane, args["correlation"], strings[name])
                for at, length, name, lane, args in self._of("kernel")
            ],
            f"CUPTI_ACTIVITY_KIND_MEMCPY({work}, bytes, copyKind, srcKind, dstKind, migrationCause)": [  # noqa: E501
                (at, at + length, process, 0, lane, *args.values(), *_kinds(name), None)
                for at, length, name, lane, args in self._of("gpu_memcpy")
            ],
            "CUPTI_ACTIVITY_KIND_RUNTIME(start, end, globalTid, correlationId, nameId)": [
                (at, at + length, process + lane, args["correlation"], strings[name])
                for at, length, name, lane, args in self._of("cuda_runtime")
            ],
            "NVTX_EVENTS(start, end, globalTid, text)": [
                (at, at + length, process + lane, name)
                for at, length, name, lane, _ in self._of("user_annotation")
            ],
        }
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("PRAGMA synchronous = OFF")
            for table, rows in tables.items():
                connection.execute(f"CREATE TABLE {table}")
                marks = ", ".join("?" * (table.count(",") + 1))
                connection.executemany(f"INSERT INTO {table.split('(')[0]} VALUES ({marks})", rows)
            for statement in statements:
                connection.execute(statement)
        return path

    def gpu_table(self):
        lines = [
            "Start (ns),Duration (ns),CorrId,GrdX,Bytes (MB),SrcMemKd,DstMemKd,Device,Strm,Name"
        ]
        for at, length, name, lane, args in self._of("kernel", "gpu_memcpy"):
            middle = "128,,None,"
            if "bytes" in args:
                middle = f",{args['bytes'] / 1e6:.3f},{name[13:-1].replace(' -> ', ',')}"
                name = f"[CUDA memcpy {'Host-to-Device' if 'HtoD' in name else 'Device-to-Host'}]"
            lines.append(f'{at},{length},{args["correlation"]},{middle},GPU (0),{lane},"{name}"')
        return "\n".join(lines) + "\n"

    def api_table(self):
        return "Start (ns),Duration (ns),Name,Result,CorrID,Pid,Tid,T-Pri,Thread Name\n" + "".join(
            f"{at},{length},{name},0,{args['correlation']},77,{lane},20,python\n"
            for at, length, name, lane, args in self._of("cuda_runtime")
        )


def _kinds(name):
    memories = ["Pageable", "Pinned", "Device"]
    return 1 if "HtoD" in name else 2, *map(memories.index, name[13:-1].split(" -> "))


def looped(step, count=30, program=None):
    program = program or Program()
    for _ in range(count):
        step(program)
    program.sync()
    return program


def healthy(program):
    program.kernel("gemm", 900)
    program.kernel(POINTWISE.format("relu"), 60)


def launch_bound(program):
    for _ in range(4):
        program.now += 10
        program.kernel("tiny", 2)


def host_sync(program):
    program.now += 40
    program.kernel("gemm", 30)
    program.item()


def pageable_copy(program):
    program.copy("HtoD (Pageable -> Device)", 4000, 32 << 20)
    program.sync()
    program.kernel("gemm", 1000)
