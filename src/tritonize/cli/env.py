"""`tritonize env`."""

from tritonize.cli import options


def env(as_json: options.Json = False) -> None:
    """Show versions, GPUs and usable tools, and what to do about each gap."""
    from tritonize.cli.output import progress, show
    from tritonize.cli.scratch import require_room
    from tritonize.environment.survey import survey
    from tritonize.report.environment import environment_report

    require_room()
    with progress() as step:
        step("Trying the driver, torch, Triton and the profilers")
        record = survey()
    show(record, environment_report(record), as_json)
