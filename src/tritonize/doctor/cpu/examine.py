from collections.abc import Sequence

from tritonize.doctor.profile import Profile
from tritonize.records.diagnosis import Diagnosis


def examine_cpu(profiles: Sequence[Profile]) -> Diagnosis:
    return Diagnosis()
