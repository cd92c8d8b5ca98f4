"""A run's results as one strict JSON object."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from harness.contest.summary import by_solution, score_of, track_scores
from harness.model.result import Result


def to_json(results: Sequence[Result], workload_counts: Mapping[str, int], **facts: object) -> str:
    """`facts` about the run join the summary."""
    candidates = [result for result in results if result.role == "candidate"]
    scores = [
        score_of(group, workload_counts.get(group[0].definition, 0)) for group in by_solution(candidates)
    ]
    verdicts = [result.verdict for result in candidates]
    summary = {
        **facts,
        "total": len(candidates),
        **{verdict: verdicts.count(verdict) for verdict in ("pass", "fail", "invalid", "error")},
        "scores": [asdict(score) for score in scores],
        "tracks": track_scores(scores),
    }
    document = {
        key: [json.loads(result.model_dump_json()) for result in results if result.role == role]
        for key, role in (("results", "candidate"), ("baselines", "baseline"))
    }
    return json.dumps({**document, "summary": summary}, indent=1, allow_nan=False)
