"""What a job can ask for: a module each, whose function takes the job's `Run` and gives its outcome."""

from harness.referee.tasks import build, describe, diagnose, instrument, judge, probe

TASKS = {
    "build": build.build,
    "judge": judge.judge,
    "describe": describe.describe,
    "probe": probe.probe,
    "check": diagnose.check,
    "diagnose": diagnose.diagnose,
    "instrument": instrument.instrument,
}
