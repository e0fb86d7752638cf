"""Language models set against each other, and against our own generators."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from tritonize.records.measurement import Measurement
from tritonize.records.timing import COMPILED, EAGER, TRITON, Record
from tritonize.report.contests import Contest, Entry, verdict_of
from tritonize.report.scores import Against, against

LEGEND = (
    "First try is a problem's first reply; after repair is the file that all rounds led to. "
    f"{TRITON} is tritonize's own generators, whose kernels no model was shown."
)


class Score(Record):
    """One writer on some problems."""

    contender: str
    problems: int
    """Those that it answered. Every share is of these."""
    unanswered: int
    """Those where its provider failed, or that have not been run. They count in no share."""
    first_try: int | None
    """Correct at the first reply. None for our own generators, which make one try."""
    first_round: int | None
    """Correct in any sample of the first round."""
    correct: int
    against: list[Against]
    """Empty without a GPU."""
    replies: dict[str, int]
    """By verdict."""
    input_tokens: int
    output_tokens: int
    """With those of unanswered problems, which were paid for too."""
    estimated: bool


class Pattern(Record):
    name: str
    problems: int
    scores: list[Score]


class ModelComparison(Record):
    device: str
    problems: int
    scores: list[Score]
    patterns: list[Pattern]
    notes: list[str]
    """What limits the comparison."""

    @property
    def timed(self) -> bool:
        return any(score.against for score in self.scores)

    @property
    def sampled(self) -> bool:
        """Whether the first round says more than the first reply."""
        return any(score.first_round != score.first_try for score in self.scores)


def models_on(device: str, contests: Sequence[Contest]) -> ModelComparison | None:
    """Over the problems that some model was given. None if there are none."""
    contests = [contest for contest in contests if _of_models(contest)]
    records = [record for contest in contests for record in _of_models(contest)]
    if not records:
        return None
    names = sorted({record.contender for record in records})
    names += [TRITON] * any(TRITON in contest.entries for contest in contests)
    timed = records[0].machine.kind != "none"
    by_pattern: dict[str, list[Contest]] = defaultdict(list)
    for contest in contests:
        known = (record.llm.pattern for record in _of_models(contest) if record.llm)
        by_pattern[next(filter(None, known), "unknown")].append(contest)
    scores = [_score(name, contests, timed) for name in names]
    return ModelComparison(
        device=device,
        problems=len(contests),
        scores=scores,
        patterns=[
            Pattern(name=name, problems=len(own), scores=[_score(n, own, timed) for n in names])
            for name, own in sorted(by_pattern.items())
        ],
        notes=_notes(scores, records),
    )


def _of_models(contest: Contest) -> list[Measurement]:
    return [entry.record for entry in contest.entries.values() if entry.record.llm]


def _score(name: str, contests: Sequence[Contest], timed: bool) -> Score:
    entries: list[Entry] = [c.entries[name] for c in contests if name in c.entries]
    answered = [entry for entry in entries if not entry.record.unanswered]
    correct = [entry for entry in answered if verdict_of(entry.record) == "correct"]
    spent = [entry.record.llm for entry in entries if entry.record.llm]
    openings = [
        [reply.verdict == "correct" for reply in effort.replies if reply.round == 1]
        for effort in spent
        if not effort.unanswered
    ]
    is_model = name != TRITON
    baselines = [EAGER, COMPILED] if timed and answered else []
    return Score(
        contender=name,
        problems=len(answered),
        unanswered=len(contests) - len(answered),
        first_try=sum(any(first[:1]) for first in openings) if is_model else None,
        first_round=sum(map(any, openings)) if is_model else None,
        correct=len(correct),
        against=[against(baseline, correct, len(answered)) for baseline in baselines],
        replies=dict(Counter(r.verdict for effort in spent for r in effort.replies).most_common()),
        input_tokens=sum(effort.input_tokens for effort in spent),
        output_tokens=sum(effort.output_tokens for effort in spent),
        estimated=any(effort.estimated for effort in spent),
    )


def _notes(scores: Sequence[Score], records: Sequence[Measurement]) -> list[str]:
    efforts = [record.llm for record in records if record.llm]
    notes = [
        f"{score.contender} has no answer to {score.unanswered:,} of "
        f"{score.problems + score.unanswered:,}, which its shares leave out."
        for score in scores
        if score.unanswered
    ]
    if len({(e.rounds, e.samples, e.max_tokens) for e in efforts}) > 1:
        notes.append("These results differ in --rounds, --samples or --max-tokens.")
    if capped := sum(effort.stopped == "tokens" for effort in efforts):
        notes.append(f"--max-tokens ended {capped:,} of the models' {len(efforts):,} runs.")
    if any(score.estimated for score in scores):
        notes.append("Tokens marked ~ are estimates, since the provider gave no count.")
    if any(effort.sandboxed is False for effort in efforts):
        notes.append("Some replies ran without a sandbox.")
    return notes
