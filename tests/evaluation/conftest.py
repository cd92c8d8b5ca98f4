import pytest

import toys


@pytest.fixture
def project(tmp_path):
    """Writes a bare solution beside a dataset of three workloads, and gives the arguments that name both."""
    workloads = [toys.workload(f"w{n}", n=n) for n in (2, 16, 300)]
    dataset = toys.write_dataset(tmp_path / "data set", toys.doubling(), *workloads)

    def written(body="return x * 2", name="kernel"):
        (tmp_path / f"{name}.py").write_text(f"import os, time, torch\ndef run(x):\n    {body}\n")
        return [tmp_path / f"{name}.py", "--dataset", dataset, "--definition", "toy"]

    written.dataset = dataset
    return written
