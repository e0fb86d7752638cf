"""Bundles against the real driver. Each is built with the GPU hidden."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from port.bundles.building import Builder

from tritonize import BundleError, load_bundle

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    both = tuple(dict.fromkeys(["sm_80", this_target()]))
    with Builder(tmp_path_factory.mktemp("bundles")) as builder:
        yield functools.partial(builder.build, targets=both)


@pytest.fixture(scope="module")
def scale(build):
    return build("scale", "[torch.randn(100), 0.5]", "[torch.randn(300)[1::2], 0.5]")


@pytest.fixture
def x():
    return torch.randn(100, device="cuda")


def this_target():
    return "sm_{}{}".format(*torch.cuda.get_device_capability())


@pytest.mark.parametrize("ptx", [False, True])
def test_it_runs_from_the_cubin_and_from_ptx(scale, x, ptx):
    bundle, odd = load_bundle(scale, ptx=ptx), torch.randn(300, device="cuda")[1::2]
    assert bundle.picked().kind == ("ptx" if ptx else "cubin")
    assert bundle.picked().gpu.name == torch.cuda.get_device_name()
    assert torch.equal(bundle(x, 0.5), x * 0.5)
    assert torch.equal(bundle(odd, 0.5), odd * 0.5)
    with pytest.raises(BundleError, match="x must be on an NVIDIA GPU, not on cpu"):
        bundle(x.cpu(), 0.5)


def test_it_waits_its_turn_on_the_current_stream(scale, x):
    bundle = load_bundle(scale)
    bundle(x, 0.5)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        result = bundle(x.fill_(4), 0.5)
    torch.cuda.synchronize()
    assert (result == 2).all()


def test_threads_share_a_bundle_though_they_have_no_context_yet(scale):
    bundle, xs = load_bundle(scale), torch.randn(200, 128, device="cuda")[:, :100]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: bundle(x, 0.5), xs))
    assert torch.equal(torch.stack(results), xs * 0.5)


def test_a_cuda_graph_replays_it_with_new_seeds(build):
    bundle, graph = load_bundle(build("seeded", "[16]")), torch.cuda.CUDAGraph()
    bundle(16)
    with torch.cuda.graph(graph):
        result = bundle(16)
    graph.replay()
    first = result.clone()
    graph.replay()
    assert not torch.equal(first, result) and ((result >= 5) & (result < 1000)).all()


def test_even_the_first_call_may_be_captured(build):
    bundle, graph = load_bundle(build("mixed", "[torch.randn(4)]")), torch.cuda.CUDAGraph()
    x = torch.zeros(4, device="cuda")
    with torch.cuda.graph(graph):
        result = bundle(x)
    x.fill_(2)
    graph.replay()
    assert result.tolist() == pytest.approx([7, 2**40, -3, 0.1])


@pytest.mark.parametrize("ptx", [False, True])
def test_descriptors_and_large_shared_memory(build, ptx):
    inputs = "[torch.randn(128, 512).half(), torch.randn(512, 192).half()]"
    product = load_bundle(build("host_descriptors", inputs), ptx=ptx)
    kept = []
    for _ in range(2):
        a, b = (torch.randn(shape, device="cuda").half() for shape in [(128, 512), (512, 192)])
        torch.testing.assert_close(product(a, b), a @ b, atol=0.1, rtol=0.01)
        kept += [a, b]  # so that the next pair has other addresses
    x = torch.randn(24, 32, device="cuda")
    copy = load_bundle(build("device_descriptors", "[torch.randn(24, 32)]"), ptx=ptx)
    assert torch.equal(copy(x), x)


@pytest.mark.parametrize("cluster", [True, False])
def test_clusters_and_cooperative_and_dependent_launches(build, x, cluster):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs sm_90 or later")
    folder = build("with_attributes", f"[torch.randn(100), {cluster}]", targets=[this_target()])
    assert torch.equal(load_bundle(folder)(x, cluster), x * 2)
