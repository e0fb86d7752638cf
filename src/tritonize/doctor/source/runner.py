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
from tritonize.problem.gradients import one_call
from tritonize.problem.spec import ProblemSpec
from tritonize.problem.tensors import tensors_in


def run(spec: ProblemSpec, choices: dict[str, int], phases: set[str], device: str = "cuda") -> None:
    """An autotuner gets the configuration that was judged: its trials would be profiled too."""
    with without_benchmarks(), configured(choices):
        module = import_subject(spec)
        if phases == {"import"}:
            return
        subject = subject_of(spec, module)
        draw = subject.inputs_with_gradients if "backward" in phases else subject.inputs
        function, inputs = subject.build(device), draw(device)
        call = one_call(spec.settings, function, inputs)
        for _ in range(2):  # The first warms up.
            with subject.running(device), torch.set_grad_enabled("backward" in phases):
                outputs = [x for x in tensors_in(call()) if x.grad_fn is not None]
                if outputs and not spec.settings.backward:
                    torch.autograd.backward(outputs, [torch.ones_like(x) for x in outputs])


if __name__ == "__main__":
    run(*pickle.loads(Path(sys.argv[1]).read_bytes()))
    torch.cuda.synchronize()
