"""The manual's quick examples, as they are printed."""

import re
import shlex
from pathlib import Path

from tuning.test_tune_model import network

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_commands(cli):
    """In order, on small files of the names that they use, and with short budgets."""
    network("model.onnx", batch="batch_size")
    Path("layers.csv").write_text(blocks("docs/sweeping.md", "csv")[0].rsplit("\n", 2)[0])
    lines = [line for block in blocks("README.md", "sh") for line in block.splitlines() if line.startswith("tilegauge")]
    assert len(lines) > 5
    for line in lines:
        _, verb, *arguments = shlex.split(re.sub(r"--budget \w+", "--budget 2s", line), comments=True)
        outcome = cli(verb, *arguments)
        assert outcome.status in (0, verb == "compare") and (outcome.out or "-o" in arguments), (line, outcome)


def test_the_python_example(capsys):
    exec(blocks("docs/results.md", "python")[0].replace('budget="30s"', 'budget="1s"'), {})
    assert capsys.readouterr().out.count(" ok ") == 2 and Path("tuned/result.json").exists()


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchor in anchors, (page.name, file, anchor)
