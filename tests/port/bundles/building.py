"""Build bundles of the samples in one worker, since starting one takes longer than compiling."""

from pathlib import Path

from tritonize.port.bundle.assembly import assemble
from tritonize.port.bundle.build import _ENVIRONMENT
from tritonize.port.bundle.folder import write_bundle
from tritonize.problem.spec import ProblemSpec
from tritonize.targets import target_named
from tritonize.worker import Worker

SAMPLES = Path(__file__).with_name("samples.py")


def sample_spec(folder: Path, name: str, inputs: str) -> ProblemSpec:
    """`inputs` is the source of a list of arguments."""
    path = folder / f"{name}_{len(list(folder.glob('*.py')))}.py"
    path.write_text(f"{SAMPLES.read_text()}\n\ndef get_inputs():\n    return {inputs}\n")
    return ProblemSpec.parse(f"{path}:{name}")


class Builder(Worker):
    def __init__(self, scratch: Path) -> None:
        super().__init__(_ENVIRONMENT)
        self.scratch = scratch

    def build(self, name: str, *inputs: str, targets: tuple[str, ...] = ("sm_90",)) -> Path:
        specs = [sample_spec(self.scratch, name, each) for each in inputs]
        job = "tritonize.port.bundle.jobs:build_target"
        builds = [self.call(job, specs, target_named(each), each == "sm_80") for each in targets]
        folder = specs[0].path.with_suffix("")
        write_bundle(folder, assemble(builds)[1], force=False)
        return folder
