"""Whole models through `torch.compile(backend="tritonize")`, beside eager PyTorch and Inductor.

    python benchmarks/models.py                    # every model; the figures need a GPU
    python benchmarks/models.py gpt2 resnet18:train --autocast bfloat16 --json models.json
    TRITON_INTERPRET=1 python benchmarks/models.py --small
    python benchmarks/models.py scaling            # compile time by graph size; needs no GPU

Each case and compiler has a process of its own, with empty caches. They compile side by side, so
a compile time includes the wait for a core: see --jobs. They are then timed one at a time.
"""

import argparse
import contextlib
import copy
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import Any

import torch
from networks import built, small_gpt

from tritonize.cores import core_count

MODELS = ("gpt2", "bert-base", "resnet18")
ON_A_GPU = (*MODELS, *(f"{name}:train" for name in MODELS), "steps")
CASES = (*ON_A_GPU, "scaling")
STEPS = 50
NODES = (200, 500, 1000, 2000)

Row = dict[str, Any]
Prepared = tuple[Row, Callable | None, Callable | None]
"""A case's row, and a step of the eager and of the compiled model."""


def compiled(model: torch.nn.Module, compiler: str, args: Namespace) -> Callable:
    if compiler == "inductor":
        return torch.compile(model)
    from tritonize.backend import compile_graph  # An uninstalled tree has no entry point.

    return torch.compile(model, backend=compile_graph, options={"tune": args.tune})


def autocast(args: Namespace, device: str) -> contextlib.AbstractContextManager:
    dtype = getattr(torch, args.autocast or "", None)
    return torch.autocast(device, dtype) if dtype else contextlib.nullcontext()


def seconds(call: Callable) -> tuple[float, Any]:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    result = call()
    wait()
    return time.perf_counter() - start, result


@contextlib.contextmanager
def with_room(args: Namespace) -> Iterator[None]:
    """One process at a time: the GPU does not hold every model's eager activations at once."""
    torch.cuda.empty_cache()
    with args.room:
        yield
        torch.cuda.empty_cache()


def distance(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """The norm of the error over the norm of what was expected."""
    pairs = [(a.double(), b.double()) for a, b in zip(found, expected, strict=True)]
    error = sum((a - b).square().sum() for a, b in pairs)
    return (error / sum(b.square().sum() for _, b in pairs)).sqrt().item()


def model_case(case: str, compiler: str, args: Namespace, device: str) -> Prepared:
    name, _, trains = case.partition(":")
    model, example, tensor_of = built(name, args.small, device)
    model.train(bool(trains))
    twin, wide, cotangents = copy.deepcopy(model), copy.deepcopy(model).double(), {}

    def step(call, given=example, narrow=True):
        mode = autocast(args, device) if narrow else contextlib.nullcontext()
        with torch.set_grad_enabled(bool(trains)), mode:
            out = tensor_of(call(given))
        if not trains:
            return [out], []
        if out.dtype not in cotangents:
            noise = torch.Generator(device).manual_seed(1)
            steps = torch.randint(-8, 9, out.shape, generator=noise, device=device)
            cotangents[out.dtype] = steps.to(out.dtype) / 8
        wanted = list(call.parameters())
        gradients = torch.autograd.grad(out, wanted, cotangents[out.dtype], allow_unused=True)
        return [out.detach()], gradients

    def errors(call, given):
        """Of the output and of the gradients, against float64."""
        exact = step(wide, given.double() if given.is_floating_point() else given, narrow=False)
        used = [k for k, gradient in enumerate(exact[1]) if gradient is not None]
        outputs, gradients = step(call, given)
        pairs = [(outputs, exact[0]), ([gradients[k] for k in used], [exact[1][k] for k in used])]
        return [distance(*pair) for pair in pairs if pair[0]]

    call = compiled(twin, compiler, args)
    with with_room(args):
        step(model)
    row = {"compile_s": seconds(lambda: step(call))[0]}
    with with_room(args):
        row |= {"errors": errors(call, example), "eager_errors": errors(model, example)}
    pairs = zip(row["errors"], row["eager_errors"], strict=True)
    row["matches"] = all(ours <= 8 * theirs + 1e-6 for ours, theirs in pairs)
    return row, lambda: step(model), lambda: step(call)


def steps_case(case: str, compiler: str, args: Namespace, device: str) -> Prepared:
    layers, width, words, length, batch = (
        (1, 16, 16, 4, 2) if args.small else (4, 256, 512, 256, 16)
    )
    model = small_gpt(layers, width, words, length).to(device)
    # Each text counts upwards from a random word, which a model can learn.
    starts = torch.randint(words, (STEPS, batch, 1), device=device)
    texts = (starts + torch.arange(length + 1, device=device)) % words

    def trainer(call):
        optimizer = torch.optim.AdamW(call.parameters(), lr=1e-3)

        def step(text=texts[0]):
            optimizer.zero_grad()
            with autocast(args, device):
                loss = call(text)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    ours, eager = trainer(compiled(copy.deepcopy(model), compiler, args)), trainer(model)
    expected = [eager(text).item() for text in texts]
    took, first = seconds(ours)
    losses = [first.item(), *(ours(text).item() for text in texts[1:])]
    gap = max(abs(a - b) / b for a, b in zip(losses, expected, strict=True))
    row = {"compile_s": took, "losses": losses, "eager_losses": expected, "errors": [gap]}
    return row | {"matches": gap < (2e-2 if args.autocast else 1e-3)}, eager, ours


def scaling_case(case: str, compiler: str, args: Namespace, device: str) -> Prepared:
    """The time to write the file for forward and backward. No kernel runs, and none compiles."""
    from tritonize.backend.building import rivals_of
    from tritonize.backend.cutting import cut, device_of
    from tritonize.backend.replaying import Replay

    table = []

    def measure(module, example):
        nodes = [x for x in module.graph.nodes if x.op not in ("placeholder", "output")]
        given = [x for x in module.graph.nodes if x.op == "placeholder"]

        def run(*values):
            (stretch,) = cut(nodes, device_of(nodes))
            replay = Replay(stretch, "graph", device_of(nodes))
            known, start = dict(zip(given, values, strict=True)), time.perf_counter()
            captured = replay.capture([known[node] for node in replay.inputs])
            file = captured.file(rivals_of(*captured.graphs)[0], guarded=True)
            row = {"nodes": len(nodes), "seconds": time.perf_counter() - start}
            table.append(row | {"launches": file.kernels, "lines": file.source.count("\n")})
            return module(*values)

        return run

    for nodes in (20, *args.nodes):  # The first pays for imports.
        torch.compiler.reset()
        model = small_gpt(round(nodes / 17), 64, 64, 16).to(device)
        text = torch.zeros(2, 17, dtype=torch.int64, device=device)
        with autocast(args, device):
            torch.compile(model, backend=measure, dynamic=False)(text)
    return {"table": table[1:], "matches": True}, None, None


def timed(eager: Callable, ours: Callable) -> Row:
    """Milliseconds a step by the wall clock, which sees the host's share too."""
    samples = {"eager_ms": [], "ms": []}
    for _ in range(6):
        for name, step in zip(samples, (eager, ours), strict=True):
            samples[name].append(
                seconds(lambda step=step: all(step() is not None for _ in "abc"))[0]
            )
    return {name: statistics.median(times[1:]) / 3 * 1e3 for name, times in samples.items()}


def work(case: str, compiler: str, args: Namespace, pipe: Connection) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITONIZE_CACHE_DIR"):
            os.environ[name] = os.path.join(folder, name)
        warnings.simplefilter("ignore")
        try:
            from tritonize.backend import reports

            device = "cuda" if torch.cuda.is_available() else "cpu"
            prepare = {"steps": steps_case, "scaling": scaling_case}.get(case, model_case)
            row, eager, ours = prepare(case, compiler, args, device)
            row["device"] = torch.cuda.get_device_name() if device == "cuda" else "interpreter"
            row["versions"] = f"torch {torch.__version__}, Triton {version('triton')}"
            row["graphs"], row["kernels"] = len(reports()), sum(x.kernels for x in reports())
            for key in ("torch_ops", "fallbacks"):
                row[key] = sorted({item for x in reports() for item in getattr(x, key)})
            torch.cuda.empty_cache()
            pipe.send(row)
            pipe.recv()
            pipe.send(timed(eager, ours) if ours and device == "cuda" else {})
        except Exception:
            pipe.send({"failure": traceback.format_exc()})


def answer(pipe: Connection) -> Row:
    try:
        return pipe.recv()
    except EOFError:
        return {"failure": "The process died."}


def measured(jobs: Sequence[tuple[str, str]], args: Namespace) -> Iterator[Row]:
    context, started = multiprocessing.get_context("spawn"), []
    args.room = context.Lock()
    for case, compiler in jobs:
        pipe, theirs = context.Pipe()
        process = context.Process(target=work, args=(case, compiler, args, theirs))
        process.start()
        theirs.close()
        started.append((process, pipe))
    rows = [answer(pipe) for _, pipe in started]
    for (case, compiler), (process, pipe), row in zip(jobs, started, rows, strict=True):
        if "failure" not in row:
            pipe.send("time")
            row |= answer(pipe)
        process.join()
        yield {"case": case, "compiler": compiler, **row}


def shown(row: Row) -> str:
    head = f"{row['case']:16}{row['compiler']:10}"
    if "failure" in row:
        return f"{head}FAILED\n{row['failure']}"
    if "table" in row:
        form = "  {nodes:5} nodes {seconds:6.1f} s {launches:5} launches {lines:6} lines"
        return "\n".join([head, *(form.format(**line) for line in row["table"])])
    errors = ", ".join(f"{error:.1e}" for error in row["errors"])
    text = f"{head}{'matches' if row['matches'] else 'DIFFERS'} ({errors})"
    if "ms" in row:
        text += f"  first call {row['compile_s']:.1f} s  {row['ms']:.2f} ms a step"
        text += f", eager {row['eager_ms']:.2f} ms: {row['eager_ms'] / row['ms']:.2f}x"
    if row["compiler"] == "tritonize":
        text += f"\n  {row['graphs']} graphs, {row['kernels']} kernels; in PyTorch: "
        text += ", ".join(row["torch_ops"] + row["fallbacks"]) or "nothing"
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--small", action="store_true", help="sizes for the interpreter")
    parser.add_argument("--autocast", choices=["bfloat16", "float16"])
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--no-inductor", action="store_true")
    parser.add_argument("--nodes", type=int, nargs="+", default=NODES, help="for scaling")
    parser.add_argument("--jobs", type=int, default=max(core_count() // 3, 1))
    parser.add_argument("--json", help="a file for the rows")
    args = parser.parse_args()
    if unknown := [case for case in args.cases if case not in CASES]:
        parser.error(f"no case {unknown[0]}; there are {', '.join(CASES)}")
    alone = args.no_inductor or os.environ.get("TRITON_INTERPRET") == "1"
    jobs = [
        (case, compiler)
        for case in args.cases or ON_A_GPU
        for compiler in ["tritonize", *["inductor"] * (not alone and case != "scaling")]
    ]
    width, rows = 1 if args.tune else args.jobs, []  # Tuning needs the GPU to itself.
    for start in range(0, len(jobs), width):
        for row in measured(jobs[start : start + width], args):
            rows.append(row)
            print(shown(row), flush=True)
            if args.json:
                with open(args.json, "w") as file:
                    json.dump(rows, file, indent=1)
    print(*{f"{x['device']}, {x['versions']}" for x in rows if "device" in x}, sep="\n")
    ours = [row for row in rows if row["compiler"] == "tritonize"]
    return int(any("failure" in x or x["fallbacks"] or not x["matches"] for x in ours))


if __name__ == "__main__":
    sys.exit(main())
