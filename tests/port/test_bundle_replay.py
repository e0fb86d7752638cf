"""Build real bundles, and run them against a driver that interprets what it is handed."""

import contextlib
import json
import subprocess
import sys

import pytest
import torch
from port.bundles.building import SAMPLES, Builder, sample_spec
from port.bundles.fake_driver import CONTEXT, FakeDriver, cuda
from torch.autograd import forward_ad

from tritonize import BundleError, InputError, load_bundle
from tritonize.launches.interpreter import interpreting, mend
from tritonize.port.bundle import ptx
from tritonize.port.bundle.build import build_bundle
from tritonize.problem.files import import_file
from tritonize.targets import targets_named

pytestmark = pytest.mark.skipif(not interpreting(), reason="a GPU has its own tests")

X = "[torch.randn(100)]"
BOTH = ("sm_80", "sm_90")


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    with Builder(tmp_path_factory.mktemp("bundles")) as builder:
        yield builder


@pytest.fixture(scope="module")
def build(builder):
    return builder.build


@pytest.fixture(scope="module")
def samples():
    mend()
    return import_file(SAMPLES)


@pytest.fixture
def gpu(monkeypatch):
    return FakeDriver(monkeypatch)


@pytest.fixture(scope="module")
def scale(build):
    shapes = ("[torch.randn(100), 0.5]", "[torch.randn(300)[1::2], 0.5]", "[torch.randn(0), 0.5]")
    return build("scale", *shapes, targets=BOTH)


@pytest.fixture(scope="module")
def in_place(build):
    return build("in_place", "[torch.randn(100), torch.randn(100)]")


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def test_each_shape_replays_and_each_kernel_loads_at_its_first_call(scale, samples, gpu):
    bundle = load_bundle(scale)
    assert str(bundle.picked()) == "sm_90a cubin on Fake GPU (sm_90)"
    assert bundle(torch.randn(0), 0.5).shape == (0,)
    assert not gpu.images and not gpu.launches
    for x, loaded in [(torch.randn(100), 1), (torch.randn(100), 1), (torch.randn(300)[1::2], 2)]:
        gpu.expect(samples.scale, x, 0.5)
        assert torch.equal(bundle(x, factor=0.5), x * 0.5)
        assert len(gpu.images) == loaded
    assert all(image.startswith(b"\x7fELF") for image in gpu.images)


def test_ptx_runs_when_forced_and_on_a_later_gpu(scale, samples, gpu):
    assert load_bundle(scale, ptx=True).picked().kind == "ptx"
    gpu.arch, x = 130, torch.randn(100)
    gpu.expect(samples.scale, x, 0.5)
    assert torch.equal(load_bundle(scale)(x, 0.5), x * 0.5)
    text = gpu.images[0].rstrip(b"\0").decode()
    assert ".version 8.0\n.target sm_80\n" in text and ".file" not in text
    assert ptx.parameter_sizes(text) == [8, 8, 4, 4, 8, 8]
    assert all(ptx.assembles(text, arch) for arch in (90, 103, 121))


def test_it_launches_on_the_current_stream_and_in_the_inputs_context(scale, gpu):
    bundle, gpu.contexts[:] = load_bundle(scale), [CONTEXT + 1]
    for gpu.stream in (7, 9):
        bundle(torch.randn(100), 0.5)
    assert [launch.stream for launch in gpu.launches] == [7, 9]
    gpu.status = cuda.CUresult.CUDA_ERROR_LAUNCH_FAILED
    with pytest.raises(BundleError, match="launch scale_kernel: CUDA_ERROR_LAUNCH_FAILED"):
        bundle(torch.randn(100), 0.5)
    assert gpu.contexts == [CONTEXT + 1]


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.randn(101), 0.5), r"x must have shape \[100\], not \[101\]. Or .* \[150\]"),
        ((torch.randn(100).half(), 0.5), "x must have dtype float32, not float16"),
        ((torch.randn(200)[::2], 0.5), r"x must have strides \[1\], not \[2\]"),
        ((torch.randn(101)[1:], 0.5), "x must have an alignment of 0 bytes .* not 4"),
        ((torch.randn(100), 0.25), "factor must be 0.5, not 0.25"),
        ((torch.randn(100), torch.tensor(0.5)), "factor must be 0.5, not a tensor"),
        ((torch.randn(100, device="meta"), 0.5), "x must be on an NVIDIA GPU, not on meta"),
        ((torch.randn(100).to_sparse(), 0.5), "x is not a dense tensor"),
        ((torch.randn(100)._neg_view(), 0.5), "x is a lazy view"),
        ((torch.randn(100).as_subclass(Subclass), 0.5), "x is of type Subclass"),
        ((torch.randn(100),), r"arguments \(x, factor\), not \(x\)"),
    ],
)
def test_a_call_outside_the_bundle_names_the_argument(scale, gpu, args, message):
    bundle = load_bundle(scale)
    bundle(torch.randn(100), 0.5)
    with pytest.raises(BundleError, match=message):
        bundle(*args)
    assert len(gpu.launches) == 1


def test_the_result_keeps_its_structure_views_and_fills(build, samples, gpu):
    folder = build("structured", "[[torch.randn(100), torch.randn(100)], {'factor': 4.0}]")
    args = [torch.randn(200)[100:], torch.randn(100, requires_grad=True)], {"factor": 4.0}
    (x, y), bundle = args[0], load_bundle(folder)
    gpu.expect(samples.structured, *args)
    result = bundle(*args)
    out, pair, (same, tripled, *constants) = result.values()
    assert list(result) == ["out", "pair", "rest"]
    assert out[0].isneginf().all() and torch.equal(out[1, :90], x[:90] * 8) and out[1, 95] == 7
    assert pair.front.data_ptr() == x[4:8].data_ptr() and not pair.front.requires_grad
    assert pair.bits.data_ptr() == out.data_ptr() and pair.bits.dtype == torch.int32
    assert same is y and torch.equal(tripled, y * 3)
    assert constants == [None, torch.Size([2, 100]), 0.5]
    with pytest.raises(BundleError, match="xs must be a sequence of 2, not a sequence of 1"):
        bundle([x], args[1])
    with pytest.raises(BundleError, match=r"options\['factor'\] must be 4.0, not 4"):
        bundle([x, y], {"factor": 4})


def test_an_update_in_place_counts_a_version_and_refuses_overlap(in_place, samples, gpu):
    bundle, memory = load_bundle(in_place), torch.randn(200)
    x, y = torch.randn(100), torch.randn(100)
    gpu.expect(samples.in_place, x, y)
    assert bundle(x, y) is None and torch.equal(x, y * 2)
    assert (x._version, y._version) == (1, 0)
    bundle(memory[:100], memory[100:])
    with pytest.raises(BundleError, match="x is written to, so it must not overlap y"):
        bundle(memory[:100], memory[96:196])
    with torch.inference_mode():
        bundle(torch.randn(100), y)
    assert len(gpu.launches) == 3


def test_arguments_that_shared_memory_must_share_it_again(build, samples, gpu):
    bundle = load_bundle(build("in_place", "torch.randn(200).chunk(2)"))
    x, y = torch.randn(400)[200:].chunk(2)
    gpu.expect(samples.in_place, x, y)
    bundle(x, y)
    assert torch.equal(x, y * 2)
    with pytest.raises(BundleError, match="y must start 400 bytes after x"):
        bundle(y, x)


def test_a_view_of_an_argument_has_its_true_gradient(build, gpu):
    bundle = load_bundle(build("second_half", "torch.randn(200).chunk(2)"))
    leaf = torch.randn(200, requires_grad=True)
    bundle(*leaf.chunk(2))[1].sum().backward()
    assert leaf.grad.tolist() == [0] * 101 + [1] * 99


def test_no_gradient_is_dropped(scale, in_place, gpu):
    leaf, written = torch.randn(100, requires_grad=True), torch.randn(100)
    load_bundle(in_place)(written, leaf)
    for result in (load_bundle(scale)(leaf, 0.5), written):
        with pytest.raises(RuntimeError, match="no backward pass"):
            (result + leaf).sum().backward()
    with pytest.raises(BundleError, match="x is written to, so it must not be a leaf"):
        load_bundle(in_place)(leaf, torch.randn(100))
    with forward_ad.dual_level(), pytest.raises(BundleError, match="forward-mode"):
        load_bundle(scale)(torch.randn(100), 0.5)
    with torch.no_grad():
        assert not load_bundle(scale)(leaf, 0.5).requires_grad


def test_a_module_takes_its_weights_from_the_caller(build, samples, gpu):
    folder, module, x = build("Scaled", X), samples.Scaled().eval(), torch.randn(100)
    assert manifest_of(folder)["state"] == ["inner.weight"]
    # The checksum holds in any order of keys, so nothing else may depend on that order.
    (folder / "manifest.json").write_text(json.dumps(manifest_of(folder), sort_keys=True))
    for state in (module.state_dict(), module):
        bundle = load_bundle(folder, state)
        gpu.expect(module, x)
        assert torch.equal(bundle(x)[1], module.inner.weight[0] * 2)
    module.factor = 3.0
    with pytest.raises(BundleError, match=r"self\.factor must be 2\.0, not 3\.0"):
        bundle(x)
    module.factor, module.inner = 2.0, torch.nn.Linear(50, 1)
    with pytest.raises(BundleError, match=r"self\.inner\.weight must have shape \[1, 100\]"):
        bundle(x)
    with pytest.raises(BundleError, match=r"needs its weights \(inner\.weight\)"):
        load_bundle(folder)
    with pytest.raises(BundleError, match=r"The state has no inner\.weight"):
        load_bundle(folder, {})


def test_a_module_that_replaces_a_tensor_is_refused(build):
    with pytest.raises(InputError, match=r"assigns to self\.last"):
        build("Remembering", X)


def test_a_weight_that_was_none_is_not_ignored(build, samples, gpu):
    folder, x = build("WithoutBias", X), torch.randn(100)
    without, biased = samples.WithoutBias(), samples.WithoutBias(bias=True)
    for state in (without, without.state_dict()):
        gpu.expect(without, x)
        assert torch.equal(load_bundle(folder, state)(x), x * 2)
    for state in (biased, biased.state_dict()):
        with pytest.raises(BundleError, match=r"self\.bias must be None, not a tensor"):
            load_bundle(folder, state)(x)


def test_an_argument_may_lie_anywhere_in_its_storage(build, samples, gpu):
    x = torch.randn(300)[200:]
    gpu.expect(samples.counts_from_its_offset, x)
    assert torch.equal(load_bundle(build("counts_from_its_offset", X))(x), x[4::2] * 2)


def test_seeds_are_drawn_at_each_call(build, samples, gpu):
    bundle = load_bundle(build("seeded", "[4]"))
    for seed in (1, 2):
        gpu.expect(samples.seeded, 4)
        torch.manual_seed(seed)
        wanted = torch.randint(5, 1000, (4,))
        torch.manual_seed(seed)
        assert torch.equal(bundle(4), wanted.float())


def test_parameters_of_every_width_arrive(build, samples, gpu):
    x = torch.arange(4.0)
    gpu.expect(samples.mixed, x)
    result = load_bundle(build("mixed", "[torch.randn(4)]"))(x)
    assert result.tolist() == pytest.approx([6, 2**40, -3, 0.1])


def test_launches_differ_by_target(build, samples, gpu):
    folder, x = build("by_capability", X, targets=BOTH), torch.randn(100)
    for gpu.arch in (86, 90):
        gpu.expect(samples.scale, x, 0.0)
        assert torch.equal(load_bundle(folder)(x), x * (gpu.arch // 10))


def test_launches_are_found_in_operators_and_after_a_warm_up(build, samples, gpu):
    x, out = torch.randn(100), torch.empty(100)
    gpu.expect(lambda x, out: samples.scale_into(samples.scale(x, 0.0), out, 0.0), x, out)
    load_bundle(build("through_an_operator", "[torch.randn(100), torch.randn(100)]"))(x, out)
    assert torch.equal(out, x * 4)
    gpu.expect(samples.scale, x, 0.0)
    assert torch.equal(load_bundle(build("warmed_up", X))(x), x * 2)


def test_host_descriptors_work_with_tma_and_without(build, samples, gpu):
    inputs = "[torch.randn(128, 64).half(), torch.randn(64, 192).half()]"
    folder = build("host_descriptors", inputs, targets=BOTH)
    for gpu.arch in (80, 90):
        bundle = load_bundle(folder)
        for _ in range(2):
            a, b = torch.randn(128, 64).half(), torch.randn(64, 192).half()
            gpu.expect(samples.host_descriptors, a, b)
            torch.testing.assert_close(bundle(a, b), a @ b, atol=0.02, rtol=0.01)
    assert gpu.maps[0][0].name == "CU_TENSOR_MAP_DATA_TYPE_FLOAT16"
    assert gpu.launches[-1].shared > 48 * 1024


def test_device_descriptors_get_scratch_memory(build, samples, gpu):
    x = torch.randn(24, 32)
    gpu.expect(samples.device_descriptors, x)
    assert torch.equal(load_bundle(build("device_descriptors", "[torch.randn(24, 32)]"))(x), x)
    (scratch,) = [each for each in gpu.memory if each.data_ptr() == gpu.launches[0].scratch]
    assert scratch.nbytes == 3 * 2 * 128


def test_clusters_and_cooperative_and_dependent_launches_keep_their_attributes(build, gpu):
    inputs = [f"[torch.randn(100), {cluster}]" for cluster in (True, False)]
    bundle, gpu.stream = load_bundle(build("with_attributes", *inputs)), 7
    for cluster in (True, False):
        bundle(torch.randn(100), cluster)
    clustered, cooperative, dependent = gpu.launches
    assert (clustered.grid, clustered.stream, dependent.grid) == ((4, 1, 1), 7, (1, 1, 1))
    assert clustered.attributes["CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION"].clusterDim.x == 2
    assert cooperative.attributes["CU_LAUNCH_ATTRIBUTE_COOPERATIVE"].cooperative == 1
    (overlap,) = dependent.attributes
    assert overlap == "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"


def test_an_autotuned_kernel_takes_the_first_configuration_that_fits(build):
    # Blocks of 16 fail an assertion, and those of 32 need more programs than the axis allows.
    (variant,) = manifest_of(build("autotuned", "[torch.empty(64 * 40_000)]"))["variants"]
    assert [step["grid"] for step in variant["programs"][0]["steps"]] == [[1, 40_000, 1]]
    with pytest.raises(InputError, match="fill_kernel needs 80,000 programs along grid axis 1"):
        build("autotuned", "[torch.empty(128 * 80_000)]")


def test_writes_are_followed_through_loops_and_branches(build):
    inputs = "[*(torch.randn(9) for _ in range(5)), torch.zeros(1, dtype=torch.int32)]"
    (variant,) = manifest_of(build("carried_pointers", inputs))["variants"]
    assert variant["programs"][0]["written"] == ["b", "c", "d", "e"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("adds", r"\.py:\d+: the call leaves work to PyTorch: aten\.add\.\n    return scale"),
        ("copies", r"aten\.flip"),
        ("hides_its_work", r"aten\.mul_"),
        ("reads", r"reads values from a tensor with item\(\)"),
        ("uploads", r"torch\.tensor"),
        ("draws", r"aten\.rand_like"),
        ("draws_on_the_host", "factor of scale_kernel changes from call to call"),
        ("takes_an_address", "factor of scale_kernel changes from call to call"),
        ("uses_a_global", "x_ptr of scale_kernel is a tensor that the call neither"),
        ("divides_its_grid", r"a grid must hold integers, not \(1\.5625, 1, 1\)"),
        ("passes_its_offset", "depends on where an argument lies in its storage"),
        ("starts_at_the_storage", "depends on where an argument lies in its storage"),
        ("copies_for_inference", r"leaves work to PyTorch: aten\.contiguous"),
        ("launches_nothing", "launches no Triton kernel"),
    ],
)
def test_what_a_replay_could_not_repeat_is_refused(build, name, message):
    with pytest.raises(InputError, match=message):
        build(name, X)


def test_the_summary_says_what_each_target_got_and_the_bundle_stands_alone(
    tmp_path, builder, monkeypatch
):
    monkeypatch.setattr(
        "tritonize.port.bundle.build.Worker", lambda env: contextlib.nullcontext(builder)
    )
    spec, folder = sample_spec(tmp_path, "only_on_hopper", X), tmp_path / "new" / "bundle"
    summary = build_bundle([spec], targets_named(["a10", "h100", "mi300x"]), folder)
    assert (summary.cubins, summary.ptx, summary.passed_over) == (["sm_90a"], ["sm_90"], ["gfx942"])
    assert "No cubin for sm_86" in str(summary) and "needs Hopper" in str(summary)
    (portable,) = folder.glob("kernels/*.ptx")
    assert "\n.target sm_90\n" in portable.read_text()

    blocked = "import sys; sys.modules['triton'] = sys.modules['tritonize'] = None"
    script = f"{blocked}; import tritonize_loader; print(tritonize_loader.load_bundle('.'))"
    said = subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True)
    assert said == "<bundle of only_on_hopper: sm_90a cubin, sm_90 ptx>\n"
    assert not [path for path in folder.iterdir() if path.name.startswith(".")]
