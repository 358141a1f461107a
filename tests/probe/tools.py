import json

import torch
from typer.testing import CliRunner

from mindiesd import probe
from mindiesd.cli import app


class Apply(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def network(middle=torch.tanh):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(16, 16), Apply(middle), torch.nn.Linear(16, 4))


def sample():
    return torch.randn(8, 16, generator=torch.Generator().manual_seed(1))


def dump(folder, model, *args, **options):
    model = model if isinstance(model, torch.nn.Module) else Apply(model)
    with probe.record(model, folder, **options):
        model(*args)
    return folder


def calls(folder, name=None, rank=0):
    lines = map(json.loads, (folder / f"rank{rank}/calls.jsonl").read_text().splitlines())
    return [line for line in lines if "name" in line and name in (None, line["name"])]


def command(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False)


def compare(*arguments):
    result = command(*arguments, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == (0 if report["agree"] else 1)
    return report


def place(finding):
    return finding["module"], finding["name"]
