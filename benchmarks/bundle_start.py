"""Build bundles with the GPU hidden, and time their start beside a cold compile. Needs a GPU.

python benchmarks/bundle_start.py [NAME...]

Each contender has a fresh process, which imports torch, starts CUDA and makes its inputs before
the clock starts. Then they take turns. `load` is the import of the Triton file, or that of
tritonize with `load_bundle`.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
NAMES = ("add_one", "softmax", "layer_norm", "monte_carlo_pi")
SHORT = 32_000
"""add_one is cut to this length, so that its time a call is all overhead."""
TARGETS = {"cubin": "sm_80,sm_90", "ptx": "sm_80"}
"""On sm_90, the second bundle has nothing left to run but sm_80 PTX."""
BAR = 5


def main(names: list[str]) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        builds = [start_build(name, way, Path(scratch)) for name in names for way in TARGETS]
        contenders = {
            (name, way): start_contender(name, way, Path(scratch))
            for name in names
            for way in ("triton", *TARGETS)
        }
        try:
            for build in builds:
                output, _ = build.communicate()
                if build.returncode:
                    sys.exit(f"{' '.join(build.args)} failed:\n{output}")
            for contender in contenders.values():
                contender.stdout.readline()
            results = {}
            for key, contender in contenders.items():
                output, _ = contender.communicate("go\n")
                results[key] = None if contender.returncode else json.loads(output)
        finally:
            for process in (*builds, *contenders.values()):
                process.kill()
    return 0 if report(results) else 1


def start_build(name: str, way: str, scratch: Path) -> subprocess.Popen:
    command = [sys.executable, "-m", "tritonize", "port", str(EXAMPLES / f"{name}_triton.py")]
    command += ["--target", TARGETS[way], "--bundle", str(scratch / f"{name}-{way}")]
    command += ["--input", f"f32[{SHORT}]"] * (name == "add_one")
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=env, text=True, **pipes)


def start_contender(name: str, way: str, scratch: Path) -> subprocess.Popen:
    folder = str(scratch / f"{name}-{way}")
    env = os.environ | {"TRITON_CACHE_DIR": f"{folder}-cache", "CUDA_CACHE_DISABLE": "1"}
    command = [sys.executable, __file__, "--contend", name, way, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=env, text=True, **pipes)


def report(results: dict) -> bool:
    print(" " * 24 + "  load ms  first call ms  quicker  with load  us a call")
    passed = True
    for (name, way), result in results.items():
        cold = results[name, "triton"]
        if not (result and cold):
            print(f"{name:16}{way:8}failed")
            passed = False
            continue
        alone = cold["first"] / result["first"]
        loaded = (cold["load"] + cold["first"]) / (result["load"] + result["first"])
        remarks = [result["ran"], "correct" if result["correct"] else "WRONG"]
        remarks += [f"UNDER {BAR}x"] * (way == "cubin" and min(alone, loaded) < BAR)
        passed &= remarks[1:] == ["correct"]
        print(
            f"{name:16}{way:8}{result['load'] * 1e3:9.1f}{result['first'] * 1e3:15.1f}"
            f"{alone:8.1f}x{loaded:10.1f}x{result['wall'] * 1e6:11.1f}  {'; '.join(remarks)}"
        )
    return passed


def contend(name: str, way: str, folder: str) -> None:
    if way != "triton":
        sys.modules["triton"] = None  # importing it now raises
    import torch

    sys.path.insert(0, str(EXAMPLES))
    source = importlib.import_module(name)
    torch.set_grad_enabled(False)
    with torch.device("cuda"):
        args = [torch.randn(SHORT)] if name == "add_one" else source.get_inputs()
        module = source.Model(*source.get_init_inputs()) if hasattr(source, "Model") else None
    for parameter in module.parameters() if module else ():
        parameter.normal_()
    wanted = (module or getattr(source, name))(*args)
    torch.cuda.synchronize()
    print("ready", flush=True)
    input()

    started = time.perf_counter()
    if way != "triton":
        function = importlib.import_module("tritonize").load_bundle(folder, module)
    elif module:
        function = importlib.import_module(f"{name}_triton").ModelNew(*source.get_init_inputs())
        function.load_state_dict(module.state_dict(), assign=True)
    else:
        function = getattr(importlib.import_module(f"{name}_triton"), name)
    loaded = time.perf_counter()
    found = function(*args)
    torch.cuda.synchronize()
    called = time.perf_counter()

    walls = []
    for _ in range(5):
        before = time.perf_counter()
        for _ in range(200):
            function(*args)
        torch.cuda.synchronize()
        walls.append((time.perf_counter() - before) / 200)
    if name == "monte_carlo_pi":  # each estimate has a standard error of 1.6e-4
        found, wanted = found[0], wanted[0]
    slack, share = {"softmax": (1e-7, 0.05), "layer_norm": (0.02, 0.02)}.get(name, (0, 5e-4))
    result = {
        "load": loaded - started,
        "first": called - loaded,
        "wall": min(walls),
        "correct": torch.allclose(found.float(), wanted.float(), atol=slack, rtol=share),
        "ran": "cold cache" if way == "triton" else str(function.picked()),
    }
    print(json.dumps(result), flush=True)
    os._exit(0)  # the next contender waits, and an orderly exit takes a second


if __name__ == "__main__":
    if sys.argv[1:2] == ["--contend"]:
        contend(*sys.argv[2:])
    else:
        sys.exit(main(sys.argv[1:] or list(NAMES)))
