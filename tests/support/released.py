"""What a program can see of the commands: their parameters, and the keys of their JSON."""

import click


def parameters(command, path=()):
    """For each command, a word for each of its arguments and flags."""
    context = click.Context(command)
    words = []
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            words.append(f"argument {len(words)} nargs={parameter.nargs} required={parameter.required}")
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            kind = "flag" if parameter.is_flag else "repeatable" if parameter.multiple else "value"
            words += [f"{name} {kind}{' required' * parameter.required}" for name in parameter.opts]
    found = {" ".join(path): words}
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        found |= parameters(command.get_command(context, name), (*path, name))
    return found


def keys(value, path=""):
    """The path of every key, less those under the keys that hold names from the data."""
    if isinstance(value, list):
        return set().union(*(keys(item, f"{path}[]") for item in value))
    if not isinstance(value, dict) or path.endswith((".libs", ".axes", ".sizes", ".extra")):
        return set()
    return {f"{path}.{key}" for key in value}.union(*(keys(v, f"{path}.{k}") for k, v in value.items()))


def documents(harness_json, old, new, right, wrong, lock):
    """One run of each command that has JSON."""
    return {
        name: harness_json(*arguments)
        for name, arguments in {
            "evaluate": ["evaluate", right, wrong, "--baseline", right, "--dataset", old],
            "leaderboard": ["leaderboard", "--dataset", old],
            "compare": ["compare", right, wrong, "--dataset", old],
            "dataset pull": ["dataset", "pull", old],
            "dataset list": ["dataset", "list", old, "--definition", "scale_w8"],
            "dataset check": ["dataset", "check", "--dataset", new],
            "dataset diff": ["dataset", "diff", old, new, "--exit-code"],
            "dataset lock": ["dataset", "lock", old, "--out", lock, "--no-run"],
            "regress": ["regress", old, new, right],
            "cache show": ["cache", "show"],
        }.items()
    }


def interface(cli, samples, folder):
    old = samples.write_dataset(folder / "old", [samples.workload("aaa", 2)])
    lines = [samples.workload("aaa", 2, stray={})]
    new = samples.write_dataset(folder / "new", lines, reference=samples.REFERENCE.replace("+ 1", "+ 2"))
    right = samples.write(folder / "right.json", samples.solution())
    wrong = samples.write(folder / "wrong.json", samples.solution(body="return x") | {"name": "wrong"})
    found = documents(samples.harness_json, old, new, right, wrong, folder / "dataset.lock")
    return {
        "parameters": parameters(cli),
        "statuses": {name: status for name, (status, _) in found.items()},
        "keys": {name: sorted(keys(document)) for name, (_, document) in found.items()},
    }
