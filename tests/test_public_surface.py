"""All that docs/api.md promises. Additions pass; what is removed, renamed or moved fails.

To make something public, add it here and to that page. Never take anything away.
"""

import dataclasses
import inspect
import operator
import pkgutil
import re
import tomllib
from pathlib import Path
from typing import get_args

import pytest
import typer

import tritonize
from tritonize.backend.options import parse_options
from tritonize.cli import app
from tritonize.records.benchmark import Benchmark
from tritonize.records.diagnosis import Diagnosis
from tritonize.records.environment import Environment
from tritonize.records.optimization import Optimization
from tritonize.records.porting import Porting
from tritonize.records.retuning import Retuning
from tritonize.records.verdict import Verdict
from tritonize.report.comparison import Comparison
from tritonize.report.summary import Reported
from tritonize.runtime.bundle.calling import Bundle
from tritonize.suite.outcome import SuiteOutcome
from tritonize.verify.replay import replay
from tritonize.verify.trial import Options, Trial

ROOT = Path(__file__).parents[1]

_PROBLEM = "tf32=False, autocast=None, backward=False"
_TRANSFORM = "x, n=None, dim=-1, norm=None"
FUNCTIONS = {
    "optimize": f"fn_or_module, example_inputs, *, {_PROBLEM}, target='sm_90', seed=0, "
    "isolate=True, route=None, llm=None, llm_command=None, generator=None, candidates=None, "
    "rounds=None, samples=None, max_tokens=None, transcript=None",
    "check": f"reference, candidate, example_inputs, *, {_PROBLEM}, isolate=True, **options",
    "bench": f"reference, candidates, example_inputs, *, {_PROBLEM}, device='cuda', check=True, "
    "compile=True, max_autotune=False, seconds=3.0, timeout=60.0, seed=0, isolate=True",
    "graphed": "fn_or_module, example_inputs",
    "load_bundle": "path, state=None, *, ptx=False",
    "Optimized.save": "self, path, *, force=False",
    "Benched.save": "self, path",
    "testing.assert_correct": "reference, candidate, example_inputs, **options",
    "backend.compile_graph": "module, example_inputs, mode=None, options=None",
    "backend.reports": "clear=False",
    "ops.attention": "q, k, v, *, is_causal=False, scale=None, enable_gqa=False, window=None, "
    "bottom_right=False, key_starts=None, key_ends=None, query_offsets=None, key_offsets=None",
    "ops.paged_attention": "q, k_cache, v_cache, block_table, seq_lens, *, scale=None",
    "ops.fft": _TRANSFORM,
    "ops.ifft": _TRANSFORM,
    "ops.rfft": _TRANSFORM,
    "ops.irfft": _TRANSFORM,
    "ops.fft_conv": "x, spectrum",
    "ops.spmv": "csr, x",
    "ops.spmv_plan": "csr",
    "ops.grouped_mm": "a, b, offs=None",
}
CLASSES = {
    "Optimized": object,
    "Benched": object,
    "TritonizeError": Exception,
    "InputError": tritonize.TritonizeError,
    "BundleError": ValueError,
    "backend.GraphReport": object,
    "backend.FallbackWarning": UserWarning,
}
CHECK_OPTIONS = {
    **dict.fromkeys(["strict", "exact_shapes", "finite", "require_gpu", "sanitize"], False),
    **{"rtol": None, "atol": None, "timeout": 60, "memory": None, "target": "sm_90", "seed": 0},
}
BACKEND_OPTIONS = {"tune": False, "check": False, "output_dir": None, "recompile_limit": 8}
GRAPH_REPORT = "name kernels compilations seconds checked torch_ops fallbacks files skipped"
VARIABLES = """TRITONIZE_CACHE_DIR TRITONIZE_REPLY_SECONDS TRITONIZE_REPLY_TOKENS TRITONIZE_ROUND
    TRITONIZE_SAMPLE TRITONIZE_MAX_TOKENS"""

_SETTINGS = "--tf32 --autocast --eval --backward"
_MODELS = "--llm --llm-command --rounds --samples --max-tokens"
_CHECKING = "--exact-shapes --finite --rtol --atol --timeout --seed"
FLAGS = {
    "optimize": f"--output -o --input {_SETTINGS} {_MODELS} --target -t --seed --route --generator "
    "--candidate --transcript --force",
    "check": f"--input {_SETTINGS} {_CHECKING} --strict --require-gpu --sanitize --memory "
    "--target -t",
    "bench": f"--output -o --input --sweep {_SETTINGS} {_CHECKING} --device --max-autotune "
    "--no-compile --no-check --seconds --csv",
    "suite": f"--output -o {_SETTINGS} {_MODELS} {_CHECKING} --only --candidates --device "
    "--max-autotune --target -t --no-port --budget --problem-timeout --retry-failed --jobs -j "
    "--ray --csv",
    "report": "--output -o --csv",
    "compare": "--threshold --across-devices",
    "doctor": f"--output -o --input {_SETTINGS} --before --all --problems --with --keep --skip "
    "--finish --target -t --no-counters",
    "port": f"--target -t --input --sweep {_SETTINGS} --configs --no-search --bundle --force",
    "tune": f"--input --sweep {_SETTINGS} --head-size",
    "env": "",
}
PRINTED = {
    "optimize": Optimization,
    "check": Verdict,
    "bench": Benchmark,
    "suite": SuiteOutcome,
    "report": Reported,
    "compare": Comparison,
    "doctor": Diagnosis,
    "port": Porting,
    "tune": Retuning,
    "env": Environment,
}
WORDS = [
    (Verdict, "verdict", "correct wrong unverifiable"),
    (Optimization, "verdict", "correct wrong unverifiable"),
    (Optimization, "generator", "compiler library llm user"),
    (Optimization, "recommendation", "use keep-pytorch untimed"),
]


def public(name):
    return operator.attrgetter(name)(tritonize)


def broken_promises(promised, function):
    """New parameters are fine if they have defaults and move no other."""
    old = inspect.signature(eval(f"lambda {promised}: None")).parameters
    new = inspect.signature(function).parameters
    for place, (name, was) in enumerate(old.items()):
        now = new.get(name)
        moved = was.kind is was.POSITIONAL_OR_KEYWORD and list(new)[place : place + 1] != [name]
        if now is None or moved or (now.kind, now.default) != (was.kind, was.default):
            yield name
    for name, now in new.items():
        gathers = now.kind in (now.VAR_POSITIONAL, now.VAR_KEYWORD)
        if name not in old and now.default is now.empty and not gathers:
            yield name


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda x, n=1, more=0, *, flag=False, other=0: None, []),
        (lambda x, size=1, *, flag=False: None, ["n"]),
        (lambda x, more=0, n=1, *, flag=False: None, ["n"]),
        (lambda x, n=2, *, flag=False: None, ["n"]),
        (lambda x, n=1, *, flag=False, needed: None, ["needed"]),
    ],
)
def test_what_counts_as_a_broken_signature(function, broken):
    assert list(broken_promises("x, n=1, *, flag=False", function)) == broken


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signatures(name):
    assert list(broken_promises(FUNCTIONS[name], public(name))) == []


@pytest.mark.parametrize("name", CLASSES)
def test_classes(name):
    assert issubclass(public(name), CLASSES[name])


def test_nothing_is_exported_by_accident():
    exported = {*tritonize.__all__}
    for module in ("backend", "ops", "testing"):
        exported |= {f"{module}.{name}" for name in public(module).__all__}
    assert exported == {name for name in [*FUNCTIONS, *CLASSES] if not name.endswith(".save")}
    assert re.match(r"\d+\.\d+", tritonize.__version__)


def test_attributes_of_results():
    """Their other attributes are the keys of `--json`."""
    evidence = Optimization.model_construct(generator="llm", recommendation="use")
    optimized = tritonize.Optimized(abs, "pass", evidence)
    assert (optimized.source, optimized.evidence) == ("pass", evidence)
    assert optimized.recommendation == "use"
    optimized.function = abs
    assert optimized(-1) == 1

    benched = tritonize.Benched(Benchmark(timed=False, matches=[], records=[]))
    assert (benched.timed, benched.matches, benched.records) == (False, [], [])
    assert benched.evidence.passed
    with pytest.raises(KeyError):
        benched["eager"]

    assert Verdict(verdict="correct").correct and not Verdict(verdict="unverifiable")
    assert list(broken_promises("self, device=None", Bundle.picked)) == []
    fields = dataclasses.fields(tritonize.backend.GraphReport)
    assert {field.name for field in fields} >= {*GRAPH_REPORT.split()}


def test_options_of_check_and_of_the_back_end():
    assert vars(Options()).items() >= CHECK_OPTIONS.items()
    assert parse_options("default", BACKEND_OPTIONS) == parse_options(None, None)
    assert parse_options("max-autotune", None).tune


def test_what_a_stored_reproducer_calls():
    promised = (
        "reference, candidate, args, *, device='cpu', init_args=None, inputs=(), settings=None, "
        "options=None, **how"
    )
    assert list(broken_promises(promised, replay)) == []
    how = "seed order config later gradients draws as_built frozen other_mode layout"
    assert vars(Trial(())).keys() >= {*how.split()}
    assert vars(Options()).keys() >= {"strict", "own", "rtol", "atol"}


def test_entry_points():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    backend = project["entry-points"]["torch_dynamo_backends"]["tritonize"]
    assert pkgutil.resolve_name(backend) is tritonize.backend.compile_graph
    assert callable(pkgutil.resolve_name(project["scripts"]["tritonize"]))


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    parameters = typer.main.get_command(app).commands[command].params
    assert {"--json", *FLAGS[command].split()} - {x for p in parameters for x in p.opts} == set()


def key_paths(node, definitions, path):
    """As "check.failures.detail". A list or a mapping stands for what it holds."""
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    for key, value in node.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from key_paths(value, definitions, f"{path}.{key}")
    inner = [node.get("items"), node.get("additionalProperties"), *node.get("prefixItems", [])]
    for part in [*node.get("anyOf", []), *inner]:
        if isinstance(part, dict):
            yield from key_paths(part, definitions, path)


@pytest.mark.parametrize("command", FLAGS)
def test_json_keys(command):
    lines = (ROOT / "tests" / "formats" / "json_keys.txt").read_text().splitlines()
    objects = (line.split(": ") for line in lines if re.match(rf"{command}\b", line))
    promised = {f"{path}.{key}" for path, keys in objects for key in keys.split()}
    schema = PRINTED[command].model_json_schema(mode="serialization")
    assert promised and promised - {*key_paths(schema, schema["$defs"], command)} == set()


@pytest.mark.parametrize(("record", "key", "words"), WORDS)
def test_words_that_scripts_match(record, key, words):
    assert {*get_args(record.model_fields[key].annotation)} >= {*words.split()}


def test_environment_variables():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    assert [name for name in VARIABLES.split() if f'"{name}"' not in source] == []


def test_the_docs_list_it_all():
    words = {*re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text())}
    names = [*FUNCTIONS, *FUNCTIONS.values(), *CLASSES, *CHECK_OPTIONS, *BACKEND_OPTIONS, *FLAGS]
    wanted = {*re.findall(r"\w+", " ".join([*names, GRAPH_REPORT, VARIABLES]))}
    assert wanted - words - {"self"} == set()
