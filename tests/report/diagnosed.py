"""A diagnosis with something of every kind, for the views."""

from tritonize.records.diagnosis import (
    Access,
    Change,
    CpuSummary,
    Diagnosis,
    Finding,
    KernelSummary,
    Lane,
    Source,
    TimelineSummary,
    Unmeasured,
)

MARKUP = '[red]<img src=x onerror=alert(1)>$\\frac{$ "&amp; :smile: 中文'
COMMAND = "ncu --set full --csv --page raw --print-units base --log-file profile.csv ./program"


def finding(rule="spills", subject="kernel", **more):
    return Finding(rule=rule, subject=subject, **{"evidence": "Seen.", "advice": "Fix.", **more})


def access(offsets, itemsize=4, **more):
    usual = {"kernel": "k", "location": "k.py:7", "text": "tl.load(x + i)", "kind": "load"}
    figures = {"sector_use": 0.125, "moved_bytes": 8e6, "itemsize": itemsize, "offsets": offsets}
    return Access(**{**usual, **figures, **more})


def everything(name=MARKUP):
    """`name` stands wherever a profile has a say."""
    peaks = {"peak_flops_per_second": 6e13, "peak_dram_bytes_per_second": 3e12}
    words = {"evidence": f"See {name}.", "advice": f"Fix {name}.", "location": name}
    return Diagnosis(
        findings=[
            finding("uncoalesced", name, saving_us=1500, saving_share=0.6, **words),
            finding("spills", "untimed"),
        ],
        not_measured=[Unmeasured(rules=["divergence"], subjects=[name], command=COMMAND)],
        sources=[Source(file=name, format="Invented")],
        kernels=[
            KernelSummary(
                name=name,
                launches=2,
                time_us=2000,
                dram_share=0.15,
                flops=1e9,
                traffic_bytes={"L2": 2e9, "DRAM": 5e8},
                **peaks,
            ),
            KernelSummary(name="copy", time_us=500, flops=0, traffic_bytes={"DRAM": 1e9}, **peaks),
            KernelSummary(name="untimed", registers=255),
        ],
        accesses=[access([[0, 4096, 8192, None]], kernel=name, location=name, text=name)],
        timelines=[
            TimelineSummary(
                device=name,
                wall_us=10_000,
                gpu_busy_us=2500,
                steps=2,
                breakdown_us={"kernels": 2500, name: 7500},
                lanes=[Lane(name=name, busy=[0, 0, 1, 0]), Lane(name="host", busy=[1, 1, 0, 0.5])],
            )
        ],
        cpu=[CpuSummary(name=name, wall_us=2e6, figures={name: 1.5})],
        changes=[
            Change(kind="finding", rule="divergence", subject=name, state="unknown"),
            Change(
                kind="kernel",
                subject="copy",
                state="better",
                before_us=1000,
                after_us=500,
                per="launch",
            ),
        ],
        notes=[f"Mind {name}\x1b[2J"],
    )
