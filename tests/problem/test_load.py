"""References as people write them."""

import resource

import pytest
import torch

from tritonize.errors import InputError
from tritonize.problem.load import load_problem
from tritonize.problem.spec import CandidateSpec, ProblemSpec, Settings, autocast_name
from tritonize.problem.tensors import tensors_in
from tritonize.records.stamp import stamped
from tritonize.verify.candidates import Loaded

MODEL = """
    class Model(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.linear = torch.nn.Linear(width, 3)
            self.drop = torch.nn.Dropout()
            self.shift = torch.randn(3)

        def forward(self, x):
            return self.drop(self.linear(x)) + self.shift

    def get_init_inputs():
        return [5]

    def get_inputs():
        return [torch.randn(2, 5)]
"""


def result(problem):
    with problem.running("cpu"):
        return problem.reference()(*problem.inputs("cpu", 0))


def test_a_model_is_built_from_its_seed(load):
    problem = load(MODEL, settings=Settings(eval=True))
    assert (problem.name, problem.is_module, problem.init_args) == ("Model", True, (5,))
    assert torch.equal(result(problem), result(problem))
    assert not torch.equal(problem.reference(seed=0).shift, problem.reference(seed=1).shift)


def test_a_script_with_prints_arguments_helpers_and_a_main(load, capsys):
    problem = load("""
        import argparse
        from torch.nn.functional import relu
        parser = argparse.ArgumentParser()
        parser.add_argument("--size", default=4)
        SIZE = parser.parse_args().size
        print("loading")

        def _helper(x):
            return relu(x)

        def double(x):
            return 2 * _helper(x)

        def get_inputs():
            return torch.ones(SIZE)

        def main():
            raise RuntimeError

        if __name__ == "__main__":
            main()
    """)
    assert problem.name == "double"
    assert result(problem).tolist() == [2] * 4
    assert capsys.readouterr().out == "loading\n"


def test_each_file_imports_its_own_sibling(write):
    problems = []
    for scale in (2, 3):
        write(f"SCALE = {scale}", f"folder {scale}/constants.py")
        source = "from constants import SCALE\ndef f(x):\n    return SCALE * x"
        path = write(source, f"folder {scale}/1-my.ref.py")
        problems.append(load_problem(ProblemSpec.parse(path, ["1"])))
    assert [result(problem) for problem in problems] == [2, 3]


def test_a_file_that_hard_codes_cuda_runs_on_the_cpu(load):
    problem = load("""
        DEVICE = torch.device("cuda:0")
        torch.cuda.set_device(0)

        def f(a, b, c, d):
            assert a.is_cuda
            torch.cuda.synchronize()
            return a + b + c + d + torch.ones(3, device="cuda")

        def get_inputs():
            one = torch.ones(3)
            return [one.cuda(), one.to("cuda"), torch.ones(3, device=DEVICE), one.to(device=0)]
    """)
    assert all(tensor.is_meta for tensor in problem.example)
    assert result(problem).tolist() == [5] * 3


def test_a_default_device_set_by_the_file_does_not_leak(load):
    problem = load(
        "torch.set_default_device('cuda')\ndef f(x):\n    return x + torch.ones(3)", "f32[3]"
    )
    assert problem.default_device
    assert torch.empty(1).device.type == "cpu"
    assert result(problem).shape == (3,)


@pytest.mark.parametrize(
    "make",
    [
        "torch.randn(N)",
        "torch.rand(N, device='cpu').cuda() * 2",
        "torch.empty(N, device='cuda').normal_()",
        "torch.randn(N, generator=torch.Generator().manual_seed(0))",
    ],
)
def test_a_6_gb_example_costs_nothing(load, make):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    problem = load(f"N = 3 << 29\ndef f(x):\n    return x\ndef get_inputs():\n    return [{make}]")
    assert problem.example[0].nbytes == 6 << 30
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 1 << 20  # KiB


def test_inputs_that_need_real_values_are_built_for_real(load):
    problem = load("""
        import numpy

        def f(x, y):
            return x.sum() + y.sum()

        def get_inputs():
            count = int(torch.randint(3, 9, ()))
            return [torch.ones(count), torch.from_numpy(numpy.random.rand(4, 2)).t()]
    """)
    real = problem.inputs("cpu", 0)
    assert [(t.shape, t.stride(), t.is_meta) for t in problem.example] == [
        (t.shape, t.stride(), True) for t in real
    ]
    assert torch.equal(real[1], problem.inputs("cpu", 0)[1])


def test_containers_and_scalars_are_arguments_and_results(load):
    problem = load("""
        def f(pair, items, named, scale, flag, nothing):
            return {"sum": (pair[0] + items[0] + named["x"]) * scale, "rest": [flag, pair[1]]}

        def get_inputs():
            return (torch.ones(2), 7), [torch.ones(2)], {"x": torch.ones(2)}, 0.5, True, None
    """)
    assert [tensor.is_meta for tensor in tensors_in(problem.example)] == [True] * 3
    assert problem.example[3:] == (0.5, True, None)
    answer = result(problem)
    assert (answer["sum"].tolist(), answer["rest"]) == ([1.5, 1.5], [True, 7])


def test_inputs_are_fresh_even_if_the_file_keeps_them_in_a_global(load):
    problem = load("""
        X = torch.zeros(4)

        def f(x, tail):
            x += 1
            return tail

        def get_inputs():
            return [X, X[2:]]
    """)
    assert result(problem).tolist() == result(problem).tolist() == [1, 1]


def test_building_inputs_leaves_the_random_state_alone(load):
    state = torch.get_rng_state()
    problem = load(MODEL)
    assert not torch.equal(problem.inputs("cpu", 0)[0], problem.inputs("cpu", 1)[0])
    assert torch.equal(torch.get_rng_state(), state)


def test_make_inputs_serves_as_the_example(load):
    problem = load(
        "def f(x):\n    return x\ndef make_inputs(seed):\n    return [torch.ones(seed + 2)]"
    )
    assert (problem.example[0].shape, problem.make_inputs(3)[0].shape) == ((2,), (5,))


def test_a_name_chooses_among_several(load):
    source = "def f(x):\n    return x\n@torch.no_grad()\ndef g(x):\n    return -x"
    assert result(load(source, "2", ref="ref.py:g")) == -2


def test_settings_hold_while_running_and_no_longer(load):
    settings = Settings(tf32=True, autocast="bfloat16")
    source = "def f(x):\n    return (x @ x).dtype, torch.backends.cuda.matmul.allow_tf32"
    assert result(load(source, "f32[2,2]", settings=settings)) == (torch.bfloat16, True)
    assert not torch.backends.cuda.matmul.allow_tf32


def test_a_candidate_gets_a_copy_of_all_the_references_state(load, write):
    problem = load(MODEL, settings=Settings(eval=True))
    reference = problem.reference(seed=7)
    path = write(MODEL.replace("Model", "ModelNew"), "new.py")
    candidate = Loaded(CandidateSpec(path), problem).built(reference, "cpu")
    x = torch.randn(2, 5)
    assert torch.equal(candidate(x), reference(x))
    assert candidate.linear.weight.data_ptr() != reference.linear.weight.data_ptr()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    path = tmp_path / "ref.py"
    path.write_bytes("# größe\r\ndef f(x):\r\n\treturn x, 'µs'".encode(encoding))
    assert result(load_problem(ProblemSpec.parse(path, ["1"]))) == (1, "µs")


@pytest.mark.gpu
def test_inputs_and_state_reach_the_gpu(load):
    problem = load(MODEL)
    inputs, reference = problem.inputs("cuda", 0), problem.reference("cuda")
    assert torch.equal(inputs[0], problem.inputs("cuda", 0)[0])
    with problem.running("cuda"):
        assert reference(*inputs).is_cuda


def test_a_generated_file_in_the_references_place(tmp_path):
    path = tmp_path / "double_triton.py"
    path.write_text(stamped("def double(x): ...\ndef launch(x): ...\n"))
    with pytest.raises(InputError, match="is a generated file"):
        load_problem(ProblemSpec.parse(path))
    with pytest.raises(InputError, match="is a generated file, and has no triple"):
        load_problem(ProblemSpec.parse(f"{path}:triple"))


@pytest.mark.parametrize("given", ["bf16", "bfloat16", "torch.bfloat16", torch.bfloat16])
def test_autocast_takes_every_name_of_a_dtype(given):
    assert autocast_name(given) == "bfloat16"
