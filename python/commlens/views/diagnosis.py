"""A check's findings for the terminal: each in a sentence, then who waits and who did what last."""

from collections.abc import Iterator

from commlens.analysis.diagnosis.findings import Check, Finding, Place
from commlens.analysis.diagnosis.sentences import op_text
from commlens.tables.job import Life
from commlens.views.text import omitted_text, printable, warning_lines
from commlens.wording import plural, ranks_text, time_text

_FINDINGS, _PLACES = 5, 6
_LEAST_IDLE_S = 0.1  # a last sign of life is only as exact as the heartbeat


def check_text(check: Check) -> str:
    parts = ["\n".join(map(printable, _lines(each))) for each in check.findings[:_FINDINGS]]
    if len(check.findings) > _FINDINGS:
        parts.append(omitted_text(len(check.findings) - _FINDINGS, "finding"))
    if not check.findings:
        parts.append(_all_clear(check))
    elif check.findings[0].suspected and Life.RUNNING.value in check.states:
        parts.append(
            "The job is still running, and a long checkpoint or evaluation looks the same."
        )
    if check.warnings:
        parts.append("\n".join(warning_lines(check.warnings)))
    return "\n\n".join(parts)


def _all_clear(check: Check) -> str:
    states = ", ".join(f"{len(ranks):,} {state}" for state, ranks in check.states.items())
    sentence = (
        f"No hang, mismatch or dead rank in {plural(check.events, 'event')} of "
        f"{plural(sum(map(len, check.states.values())), 'rank')} ({states})."
    )
    if Life.RUNNING.value in check.states:
        sentence += f" An op counts as stuck after {time_text(check.stuck_after_s)}."
    return sentence


def _lines(finding: Finding) -> Iterator[str]:
    yield f"{'suspected ' * finding.suspected}{finding.kind}: {finding.message}"
    yield f"  at fault:    {ranks_text(finding.ranks)}"
    if finding.kind not in ("mismatch", "deadlock"):
        yield from _listed("did last:", [_last_text(place) for place in finding.last])
    yield from _listed("waiting:", [_wait_text(place) for place in finding.waits])
    if finding.ended_after:
        yield f"  ended after: {ranks_text(finding.ended_after)}, not at fault"


def _listed(label: str, texts: list[str]) -> Iterator[str]:
    if len(texts) > _PLACES:
        texts = [*texts[:_PLACES], omitted_text(len(texts) - _PLACES, "op")]
    for index, text in enumerate(texts):
        yield f"  {'' if index else label:13}{text}"


def _wait_text(place: Place) -> str:
    age = "" if place.age_s is None else f" for {time_text(place.age_s)}"
    failed = ", until it failed" * (place.status == "failed")
    return f"{ranks_text(place.ranks)}{age} in {op_text(place)}{failed}"


def _last_text(place: Place) -> str:
    verb = {"ok": "finished", "pending": "launched", "failed": "failed in"}[place.status]
    step = "" if place.step is None else f", in step {place.step}"
    idle = (place.age_s or 0) >= _LEAST_IDLE_S
    age = f", and nothing for {time_text(place.age_s)} after" * idle
    return f"{ranks_text(place.ranks)} {verb} {op_text(place)}{step}{age}"
