from collections.abc import Sequence

from tritonize.doctor.profile import Profile
from tritonize.records.diagnosis import Diagnosis


def examine_kernels(profiles: Sequence[Profile]) -> Diagnosis:
    return Diagnosis()
