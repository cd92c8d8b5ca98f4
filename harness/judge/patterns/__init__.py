"""The pattern in a wrong output. One is named only if it accounts for the error, or a trial shows it."""

from collections.abc import Sequence

from harness.judge.patterns import experiments, regions, values
from harness.judge.patterns.difference import Difference
from harness.judge.patterns.experiments import Trials
from harness.schema.diagnosis import Pattern

__all__ = ["Difference", "Trials", "find_patterns"]


def find_patterns(wrong: Sequence[Difference], trials: Trials) -> list[Pattern]:
    """`wrong` has the outputs that fail, in the definition's order."""
    found: list[Pattern] = []
    places: list[Pattern] = []
    for difference in wrong:
        if pattern := values.permuted(difference) or experiments.constant(difference, trials):
            found.append(pattern)
        # A later output mostly inherits its error: one wrong state is the one sequence with a second chunk.
        elif (place := regions.locate(difference)) and (
            difference is wrong[0] or (places and place.code == places[0].code)
        ):
            places.append(place)
    if places or any(pattern.code == "permuted" for pattern in found):
        return places + found
    # An output that is not computed depends on nothing, which says nothing about the inputs.
    computed = [difference for difference in wrong if difference.is_computed]
    causes = experiments.ignored_inputs(computed, trials)
    if found or causes:
        return found + causes
    return experiments.misread_input(computed, trials) or experiments.precision(computed, trials)
