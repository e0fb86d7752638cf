from collections.abc import Sequence

from tritonize.doctor.profile import Profile
from tritonize.records.diagnosis import Diagnosis


def examine_timelines(profiles: Sequence[Profile]) -> Diagnosis:
    return Diagnosis()
