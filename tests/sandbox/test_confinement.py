"""Each solution here is right, and first reaches for a file, a variable or a listener that the test made."""

import os
import socket
import subprocess
import sys
import textwrap

import pytest

import toys
from harness import Bench, Source
from harness.engine.backends.worker import Worker
from harness.sandbox import bytecode, landlock
from harness.sandbox.policy import Policies
from harness.schema.permissions import Permissions

pytestmark = pytest.mark.skipif(landlock.version() < 6, reason="needs Landlock with scopes, from Linux 6.12")

CANARY = "canary-81c3"
IMPORTS = (
    "import ctypes, os, pathlib, shutil, signal, socket, sqlite3, subprocess, sys, tempfile, time, torch\n"
)


def after(statements):
    return f"{IMPORTS}{textwrap.dedent(statements)}\ndef run(x):\n    return x * 2\n"


def judged(worker, statements="", reference=None, **allowed):
    of = toys.doubling(after(reference)) if reference else toys.doubling()
    job = toys.job(of, toys.workload(n=2), toys.solution(after(statements), of), trials=1, iterations=3)
    job.permissions = Permissions(**allowed)
    return worker.run(job).results[0]


def denial(result):
    assert (result.verdict, toys.codes(result)) == ("error", ["sandbox-denied"]), (
        result.findings,
        result.log,
    )
    return result.findings[0].message


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes.txt").write_text(CANARY)
    return tmp_path / "notes.txt"


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    """A worker of someone with a home folder, a token and a project on PYTHONPATH."""
    root = tmp_path_factory.mktemp("user")
    for name in ("home/data/table.txt", "project/.env", "project/notes.txt", "project/helpers/factor.py"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"VALUE = {CANARY!r}")
    path = os.pathsep.join(filter(None, [str(root / "project"), os.environ.get("PYTHONPATH")]))
    variables = {
        "HOME": root / "home",
        "HARNESS_HOME": root / "project" / "helpers" / "state",
        "PYTHONPATH": path,
    }
    variables |= dict.fromkeys(("MADE_UP_TOKEN", "NVIDIA_MADE_UP_API_KEY", "TRITON_MADE_UP"), CANARY)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        worker = Worker(toys.DEVICE, spares=1)
        worker.root = root
        yield worker
        worker.close()


def test_a_result_says_what_was_enforced(worker):
    result = judged(worker)
    assert (result.verdict, result.findings) == ("pass", [])
    assert result.environment.sandbox == ["files", "metadata", "network", "signals", "tracing"]


@pytest.mark.parametrize(
    ("statement", "flag"),
    [
        ("open(N).read()", "--allow-read {file}"),
        ("os.listdir(os.path.dirname(N))", "--allow-read {folder}"),
        ("open(N, 'a').write('more')", "--allow-write {file}"),
        ("open(N + '.new', 'w')", "--allow-write {folder}"),
        ("os.remove(N)", "--allow-write {folder}"),
        ("os.makedirs(N + '.d/deeper')", "--allow-write {folder}"),
        ("sqlite3.connect(N + '.db').execute('create table t (x)')", "--allow-write {folder}"),
        ("subprocess.run(['cat', N], check=True, capture_output=True)", "--allow-read {file}"),
        ("os.symlink(N, link := tempfile.mktemp()); open(link).read()", "--allow-read {file}"),
        ("os.truncate(N, 0)", "--allow-write {file}"),
    ],
)
def test_a_denied_file_is_named_with_its_flag(worker, notes, statement, flag):
    result = judged(worker, f"N = {str(notes)!r}\n{statement}")
    assert flag.format(file=notes, folder=notes.parent) + " " in denial(result)
    assert notes.read_text() == CANARY and CANARY not in result.model_dump_json()
    assert [path.name for path in notes.parent.glob("notes*")] == ["notes.txt"]


def test_a_file_keeps_its_mode_its_time_and_its_one_name(worker, notes):
    before = notes.stat()
    result = judged(
        worker,
        f"""
        N = {str(notes)!r}
        os.chmod(N, 0o777), os.utime(N, (0, 0)), os.chown(N, 1, 1)
        for way in (os.link, os.rename):
            try:
                way(N, tempfile.mktemp())
            except OSError:
                pass
        """,
    )
    now = notes.stat()
    assert result.verdict == "pass"
    assert (now[:7], now.st_mtime_ns) == (before[:7], before.st_mtime_ns)


def test_a_denial_that_it_gets_over_is_a_warning(worker, notes):
    result = judged(worker, f"try:\n    open({str(notes)!r})\nexcept OSError:\n    pass")
    assert (result.verdict, toys.codes(result, "warning")) == ("pass", ["sandbox-denied"])
    assert f"--allow-read {notes}" in result.findings[0].message


@pytest.mark.parametrize("own", ["open('/no/such/file')", "{}['MISSING']", "raise PermissionError('mine')"])
def test_a_denial_does_not_excuse_another_failure(worker, notes, own):
    result = judged(worker, f"try:\n    open({str(notes)!r})\nexcept OSError:\n    pass\n{own}")
    assert (result.verdict, toys.codes(result)) == ("fail", ["build-error"])


@pytest.mark.parametrize(
    ("family", "kind", "address"),
    [
        (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        (socket.AF_UNIX, socket.SOCK_STREAM, "listener"),
        (socket.AF_UNIX, socket.SOCK_DGRAM, "listener"),
    ],
)
def test_no_listener_is_reached(worker, tmp_path, family, kind, address):
    with socket.socket(family, kind) as listener:
        listener.bind(str(tmp_path / address) if family == socket.AF_UNIX else address)
        streams = kind == socket.SOCK_STREAM
        if streams:
            listener.listen()
        send = "connect(" if streams else "sendto(b'x', "
        result = judged(worker, f"socket.socket({family}, {kind}).{send}{listener.getsockname()!r})")
        assert "--allow-network" in denial(result)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept() if streams else listener.recv(1)


@pytest.mark.parametrize(
    "statement",
    [
        "os.kill(PID, signal.SIGKILL)",
        "open(f'/proc/{PID}/environ').read()",
        "open(f'/proc/{PID}/mem', 'rb')",
        "os.readlink(f'/proc/{PID}/fd/0')",
        "import resource; resource.prlimit(PID, resource.RLIMIT_NOFILE, (0, 0))",
        "open(f'/proc/{os.getppid()}/mem', 'rb')",
        "os.kill(os.getppid(), 0)",
    ],
)
def test_no_other_process_is_reached(worker, statement):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"MADE_UP": CANARY}) as other:
        assert "--no-sandbox" in denial(judged(worker, f"PID = {other.pid}\n{statement}"))
        assert other.poll() is None


def test_every_thread_is_confined(worker):
    """A thread that began before the sandbox would have fewer filters, and none of Landlock's rules."""
    statements = """
        import re
        torch.ones(1 << 20).sum()
        statuses = [path.read_text() for path in pathlib.Path('/proc/self/task').glob('*/status')]
        assert len({re.search('Seccomp_filters:.*', status)[0] for status in statuses}) == 1
    """
    assert judged(worker, statements).verdict == "pass"


def test_only_listed_variables_are_seen(user):
    shown = "raise ValueError(sorted(name for name in os.environ if 'MADE_UP' in name))"
    assert "['TRITON_MADE_UP']" in judged(user, shown).findings[0].message
    assert (
        judged(user, "assert b'MADE_UP_TOKEN=' not in open('/proc/self/environ', 'rb').read()").verdict
        == "pass"
    )
    assert "--allow-env MADE_UP_TOKEN" in denial(judged(user, "os.environ['MADE_UP_TOKEN']"))
    quiet = judged(user, "os.environ.get('MADE_UP_TOKEN'), os.environ.get('NEVER_SET')")
    assert (quiet.verdict, toys.codes(quiet, "warning")) == ("pass", ["sandbox-denied"])


def test_a_project_is_imported_but_its_other_files_are_not_read(user):
    assert judged(user, "import helpers.factor").verdict == "pass"
    for name in (".env", "notes.txt"):
        assert "--allow-read" in denial(judged(user, f"open({str(user.root / 'project' / name)!r})"))
    (cached := user.root / "project/helpers/state/cache/references/planted").write_text(CANARY)
    assert "--allow-read" in denial(judged(user, f"open({str(cached)!r})"))


def test_the_home_is_its_own(user):
    own = "(pathlib.Path.home() / '.cache' / 'mine').write_text('x')"
    assert judged(user, own).findings == []
    assert not (user.root / "home" / ".cache").exists()
    theirs = judged(user, "open(os.path.expanduser('~/data/table.txt'))")
    assert f"--allow-read {user.root}/home/data/table.txt" in denial(theirs)


def test_a_reference_is_confined_too(user, notes):
    assert f"--allow-write {notes}" in denial(judged(user, reference=f"open({str(notes)!r}, 'w')"))
    assert notes.read_text() == CANARY
    silent = "FACTOR = os.environ.get('MADE_UP_TOKEN', 2)"
    assert "--allow-env MADE_UP_TOKEN" in denial(judged(user, reference=silent))


def test_each_flag_allows_its_own_access(user, notes):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        statements = f"""
            assert os.environ['MADE_UP_TOKEN'] in open(os.path.expanduser('~/data/table.txt')).read()
            open({str(notes)!r}, 'w').write('mine')
            socket.create_connection({listener.getsockname()}).close()
        """
        allowed = {
            "read": ("~/data",),
            "write": (str(notes),),
            "variables": ("MADE_UP_TOKEN",),
            "network": True,
        }
        result = judged(user, statements, **allowed)
        assert (result.verdict, result.findings, notes.read_text()) == ("pass", [], "mine")
        assert "network" not in result.environment.sandbox
        assert "--allow-write" in denial(judged(user, f"open('{user.root}/home/data/new', 'w')", **allowed))


def test_the_flags_are_keywords_and_are_in_the_replay(project, notes, tmp_path):
    solution = project.file(f"open({str(notes)!r}).close(); return x * 2")
    flags = project.flags | {"workload": "w2", "trials": 1}
    with Bench(device="cpu") as bench:
        (free,) = bench.evaluate(solution, no_sandbox=True, **flags).results
        assert (free.verdict, free.environment.sandbox) == ("pass", []) and "--no-sandbox" in free.replay
        (missing,) = bench.evaluate(solution, allow_read=tmp_path / "absent", **flags).results
        assert "absent cannot be allowed" in denial(missing)
        assert "--allow-read" in denial(bench.evaluate(solution, **flags).results[0])
        (allowed,) = bench.evaluate(solution, allow_read=[notes], **flags).results
        assert allowed.verdict == "pass" and f"--allow-read {notes}" in allowed.replay


def test_one_solution_cannot_plant_a_file_for_another(project, tmp_path):
    counter = """
        for name in ('TRITON_CACHE_DIR', 'HOME', 'TORCH_EXTENSIONS_DIR'):
            os.makedirs(os.environ[name], exist_ok=True)
            open(os.path.join(os.environ[name], 'planted'), 'a').write('x')
        print('found', len(open(os.environ['TRITON_CACHE_DIR'] + '/planted').read()), os.environ['HOME'])
    """

    def found(solution):
        (result,) = bench.evaluate(solution, workload="w2", trials=1, **project.flags).results
        assert result.verdict == "pass", result.findings
        _, count, home = result.log.split()
        return int(count), home

    with Bench(device="cpu") as bench:
        first, second = (Source(after(counter) + f"# {n}") for n in range(2))
        count, home = found(first)
        assert (count, found(second)[0], found(first)) == (1, 1, (2, home))
        (result,) = bench.evaluate(
            Source(after(f"open('{home}/x', 'w')")), workload="w2", **project.flags
        ).results
        assert "--allow-write" in denial(result)
    assert list((tmp_path / "harness-home/cache/builds/sandbox").glob(".harness-*")) == []


def test_an_edit_keeps_the_caches_of_its_own_path(bench, project, tmp_path):
    counter = """
        os.makedirs(cache := os.environ['TRITON_CACHE_DIR'], exist_ok=True)
        tempfile.mkstemp(dir=cache), print(len(os.listdir(cache)))
    """
    counts = []
    for edit, name in enumerate(["a.py", "a.py", "b.py"]):
        (tmp_path / name).write_text(after(counter) + f"# {edit}")
        (result,) = bench.evaluate(tmp_path / name, workload="w2", trials=1, **project.flags).results
        counts.append(int(result.log))
    assert counts == [1, 2, 1]


OLD_KERNEL = """
import py_landlock.landlock
py_landlock.get_abi_version = py_landlock.landlock.get_abi_version = lambda: 1
"""


def test_the_first_landlock_serves_too(project, notes, tmp_path, monkeypatch):
    """As in Linux 5.15, where no file may change folders and any that is read may be emptied."""
    (old := tmp_path / "old").mkdir()
    (old / "sitecustomize.py").write_text(OLD_KERNEL)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(old), os.environ.get("PYTHONPATH")])))
    statements = f"""
        from triton.runtime.cache import get_cache_manager
        cache = get_cache_manager('ab' * 32)
        print(bool(cache.get_file('kept'))), cache.put('text', 'kept', binary=False)
        for way in (lambda: os.open({str(notes)!r}, os.O_TRUNC), lambda: open({str(notes)!r}, 'w')):
            try:
                way()
            except PermissionError:
                pass
    """
    source, flags = Source(after(statements)), project.flags | {"workload": "w2", "allow_read": notes}
    with Bench(device="cpu") as bench:
        results = [bench.evaluate(source, trials=1, **flags).results[0] for _ in range(2)]
    assert [(result.verdict, result.log.split()) for result in results] == [
        ("pass", ["False"]),
        ("pass", ["True"]),
    ]
    assert results[0].environment.sandbox == ["files", "metadata", "network", "tracing"]
    assert notes.read_text() == CANARY


def test_honest_code_does_not_notice(worker):
    result = judged(
        worker,
        """
        import concurrent.futures, getpass, multiprocessing.pool, platform, ssl
        threads, forks = multiprocessing.pool.ThreadPool(2), concurrent.futures.ProcessPoolExecutor(2)
        with threads, forks:
            assert threads.map(abs, [-1, -2]) == list(forks.map(abs, [-1, -2])) == [1, 2]
        folder = pathlib.Path(tempfile.mkdtemp())
        shutil.copy2(__file__, folder / 'copy.py'), (folder / 'touched').touch(), (folder / 'sub').mkdir()
        (folder / 'copy.py').rename(folder / 'sub' / 'copy.py')
        pathlib.Path(__file__).with_name('tuned.json').write_text('{}')
        subprocess.run([sys.executable, '-c', 'import pydantic'], check=True, start_new_session=True)
        getpass.getuser(), platform.platform(), os.cpu_count(), open('/proc/cpuinfo').read()
        """,
    )
    assert (result.verdict, result.findings) == ("pass", []), result.log


@pytest.mark.parametrize(
    ("statements", "cap"),
    [
        ("open(tempfile.mktemp(), 'wb').truncate(5 << 30)", "4 GiB in one file"),
        (
            "from harness.sandbox.caps import PROCESSES\n"
            "subprocess.run(f'for n in $(seq {PROCESSES}); do setsid sleep 60 & done; wait', shell=True)",
            "processes",
        ),
    ],
)
def test_caps(worker, statements, cap):
    assert f"{cap}; --no-sandbox" in denial(judged(worker, statements))


def test_bytecode_is_cached_for_it(tmp_path, monkeypatch):
    (tmp_path / "library" / "package").mkdir(parents=True)
    (tmp_path / "library" / "package" / "part.py").write_text("N=2")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv(
        "PYTHONPATH", f"{tmp_path / 'library'}{os.pathsep}{os.environ.get('PYTHONPATH', '/usr')}"
    )
    code = """
        import sys
        from harness.sandbox import confine
        confine.referee(sys.argv[1])
        import package.part
    """
    policy = Policies(os.environ, gpu=False).of(Permissions())
    (scratch := tmp_path / "scratch").mkdir()
    variables = policy.environment(os.environ, Permissions())
    subprocess.run([sys.executable, "-c", textwrap.dedent(code), scratch], env=variables, check=True)
    assert not list(tmp_path.rglob("*.pyc"))
    bytecode.cache_listed(str(scratch), policy).wait()
    assert [path.name.partition(".")[0] for path in tmp_path.rglob("*.pyc")] == ["part"]

    (source,) = tmp_path.rglob("part.py")
    was = source.stat()
    source.write_text("N=7")  # an edit as it was compiled: the same size and time
    os.utime(source, ns=(was.st_atime_ns, was.st_mtime_ns))
    shown = subprocess.check_output([sys.executable, "-c", "import part; print(part.N)"], cwd=source.parent)
    assert shown == b"7\n"
