"""Call a Triton file on the GPU, as a program that Nsight Compute can profile.

python -m tritonize.doctor.source.runner REQUEST
"""

import pickle
import sys
from pathlib import Path

import torch

from tritonize.compat.triton_autotune import configured
from tritonize.compat.triton_capture import without_benchmarks
from tritonize.port.subject import import_subject, subject_of
from tritonize.problem.spec import ProblemSpec
from tritonize.problem.tensors import map_tensors, tensors_in


def run(spec: ProblemSpec, choices: dict[str, int], phases: set[str], device: str = "cuda") -> None:
    """An autotuner gets the configuration that was judged: its trials would be profiled too."""
    with without_benchmarks(), configured(choices):
        module = import_subject(spec)
        if phases == {"import"}:
            return
        subject = subject_of(spec, module)
        function, inputs = subject.build(device), subject.inputs(device)
        if "backward" in phases:
            inputs = map_tensors(inputs, lambda x: x.detach().requires_grad_(x.is_floating_point()))
        for _ in range(2):  # The first warms up.
            with subject.running(device), torch.set_grad_enabled("backward" in phases):
                outputs = [x for x in tensors_in(function(*inputs)) if x.grad_fn is not None]
                if outputs:
                    torch.autograd.backward(outputs, [torch.ones_like(x) for x in outputs])


if __name__ == "__main__":
    run(*pickle.loads(Path(sys.argv[1]).read_bytes()))
    torch.cuda.synchronize()
